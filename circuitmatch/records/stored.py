"""Reading a stored report. This is the only code that knows what earlier releases wrote."""

import json
from pathlib import Path
from typing import Any

from circuitmatch.crasp.rewrite import whole_of
from circuitmatch.data.files import check_format, read_text
from circuitmatch.errors import InputError, brief
from circuitmatch.records.base import FORMAT
from circuitmatch.records.report import Report

Stored = dict[str, Any]

_WHOLE_SEQUENCES = (
    "Each step was swapped at every position from one source sequence, and steps that share their "
    "sites were swapped as a group."
)
_RANDOM_SUBSETS = (
    "Each intervention set a random subset of the steps at a random subset of positions, each "
    "from its own source position. The hypothesis also had to be complete (other heads were "
    "resampled), minimal, and to beat rival accounts where they predicted otherwise."
)
_FORMER_FAILURE = 0.75


def read_report(path: Path) -> Report:
    """Read a `report.json`, or the folder that has it."""
    path = path / "report.json" if path.is_dir() else path
    try:
        stored = json.loads(read_text(path, "report"))
        check_format(path, stored["format"], FORMAT)
        return Report.model_validate(migrated(stored))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not a report, or is damaged: {brief(error)}") from None


def migrated(stored: Stored) -> Stored:
    """Return a report with the keys that its release did not write. No stored value changes."""
    report = dict(stored)
    if not report.get("hypothesis"):
        report["hypothesis"] = {x["name"]: x["sites"] for x in report["steps"]}
        report.setdefault("method", _WHOLE_SEQUENCES)
    report.setdefault("method", _RANDOM_SUBSETS)
    report["parts"] = [{"within": whole_of(x["name"])} | x for x in report.get("parts", [])]
    if report.get("diagnosis"):
        report["diagnosis"] = _diagnosis(report["diagnosis"])
    return report


def _diagnosis(stored: Stored) -> Stored:
    """Fill in a diagnosis.

    Blames and causes were once stored only if they had passed on the test split.
    """
    trained, *longer = stored["by_length"]
    mark = min(_FORMER_FAILURE, trained["interval"][0])
    failing = [x["lengths"] for x in longer if x["interval"][1] < mark]
    found = {"fails_at": failing[0] if failing else None} | stored
    for key in ("blamed", "causes"):
        found[key] = [{"confirmed": True} | x for x in stored.get(key, [])]
    return found
