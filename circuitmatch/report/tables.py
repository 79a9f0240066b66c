"""A report's tables, and any table as CSV, in which names and tokens stay text."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd
from pydantic import BaseModel

from circuitmatch.records.diagnosis import Blame, RepairRecord
from circuitmatch.records.report import Report
from circuitmatch.sites import Site, names, site_set

_JOINS = {"sites": " + ", "steps": ", ", "tested_with": ", ", "context": ", "}
_JOINS |= {"together_with": ", "}


def tables(report: Report) -> dict[str, pd.DataFrame]:
    """Return the tables by file name, with a column for each figure."""
    scored = ["score", "low", "high", "chance", "control", "pairs"]
    kept = ["kept", "low", "high", "control", "sequences"]
    probed = [
        "step",
        "site",
        "encoding",
        "metric",
        "score",
        "control",
        "baseline",
        "transfer",
        "rows",
    ]
    return {
        "steps": _flat(
            [*report.steps, *report.parts],
            ["name", "verdict", "sites", "tested_with", *scored, "context"],
        ),
        "scores": _flat(
            report.scores,
            ["steps", "sites", *scored, "changed", "unchanged", "distinct", "context"],
        ),
        "shares": shares(report).reset_index(allow_duplicates=True),
        "contests": _flat(report.contests, ["steps", "rival", "by", "outcome", "cases"]),
        "probes": _flat(report.probes, probed),
        "wiring": _flat(report.wiring, ["source", "target", "verdict", "through", "score"]),
        "heads": _flat(report.heads, ["site", "operation", "in_crasp", *kept, "together_with"]),
        "diagnosis": repairs(report)
        .drop(columns=["tested_with", "evidence"])
        .assign(sites=lambda x: x.sites.map(" + ".join))
        .assign(lengths=lambda x: x.lengths.map(lambda span: "{} to {}".format(*span))),
        "causes": causes(report).drop(columns="evidence"),
    }


def shares(report: Report) -> pd.DataFrame:
    """Return a row for every head, and for any other site with a share; a column for each step
    that is located. Keys and values count for their head."""
    model, columns = report.model, {}
    for step in (*report.steps, *report.parts):
        if step.shapley:
            sites = map(Site.parse, step.shapley)
            columns[step.name] = {x.owner or x: step.shapley[str(x)] for x in sites}
    heads = [Site("head", x, y) for x in range(model.layers) for y in range(model.heads)]
    rows = site_set([*heads, *(site for own in columns.values() for site in own)])
    table = {name: [own.get(site, 0.0) for site in rows] for name, own in columns.items()}
    return pd.DataFrame(table, index=pd.Index(names(rows), name="site"))


def repairs(report: Report) -> pd.DataFrame:
    """Return the blamed steps, repaired after those before them; then each other step, alone."""
    columns = ["step", "sites", "blamed", "confirmed", "share", "share_low", "share_high", "repair"]
    columns += ["before", "repaired", "control", "in_training", "sequences", "lengths"]
    columns += ["tested_with", "causes", "evidence"]
    if not (found := report.diagnosis):
        return pd.DataFrame(columns=columns)

    def row(repair: RepairRecord, owner: Blame | RepairRecord) -> dict[str, Any]:
        low, high = owner.share_interval or (None, None)
        own = {"sites": owner.sites, "share": owner.share, "share_low": low, "share_high": high}
        return dict(repair) | own | {"repair": repair.kinds[-1], "repaired": repair.exact_match}

    causes, rows = found.confirmed_causes, []
    for x in found.blamed:
        about = {"step": x.step, "tested_with": x.tested_with, "confirmed": x.confirmed}
        about |= {"causes": ", ".join(y.kind for y in causes)}
        about |= {"evidence": " ".join(y.evidence for y in causes)}
        rows.append(row(x.repair, x) | about | {"blamed": True})
    for y in found.repairs:
        if not any(x.step in y.steps for x in found.blamed):
            step = y.step or y.steps[-1]
            about = {"step": step, "tested_with": [x for x in y.steps if x != step]}
            about |= {"blamed": False, "confirmed": False, "causes": "", "evidence": ""}
            rows.append(row(y, y) | about)
    return pd.DataFrame(rows, columns=columns)


def causes(report: Report) -> pd.DataFrame:
    """Return a row for each cause that the selection split suggested."""
    columns = ["kind", "factor", "confirmed", "share", "share_low", "share_high", "evidence"]
    rows = []
    for x in report.diagnosis.causes if report.diagnosis else ():
        low, high = x.share_interval or (None, None)
        rows.append(dict(x) | {"share_low": low, "share_high": high})
    return pd.DataFrame(rows, columns=columns)


def _flat(records: Sequence[BaseModel], columns: list[str]) -> pd.DataFrame:
    rows: list[dict[str, Any]] = [
        {k: _JOINS[k].join(x) if k in _JOINS else x for k, x in dict(record).items()}
        for record in records
    ]
    for row in rows:
        row["low"], row["high"] = row.get("interval") or (None, None)
    return pd.DataFrame(rows, columns=columns)


def to_csv(table: pd.DataFrame) -> bytes:
    """Write CSV, with an apostrophe before text that a spreadsheet would run as a formula."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) else value

    return table.map(inert).to_csv(index=False, lineterminator="\n").encode()
