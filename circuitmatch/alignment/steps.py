"""From findings to a report's record of each step."""

from collections.abc import Mapping

from circuitmatch.alignment import sentences
from circuitmatch.alignment.shares import Share
from circuitmatch.alignment.variables import are_copies
from circuitmatch.alignment.verdict import STEP_VERDICTS, Finding
from circuitmatch.crasp import Program
from circuitmatch.crasp.printer import format_step
from circuitmatch.crasp.rewrite import whole_of
from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.criteria import PASSES
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.iia import estimate_of
from circuitmatch.records.report import StepRecord
from circuitmatch.records.scores import ScoreRecord
from circuitmatch.sites import Site, names, site_set


def step_records(
    written: Program,
    sample: Sample,
    findings: Mapping[str, Finding],
    scores: list[ScoreRecord],
    shares: Mapping[Variable, Mapping[Site, Share]],
) -> tuple[list[StepRecord], list[StepRecord]]:
    """Return the program's own steps, each answering for the counts inside it; and those counts."""
    records = {name: _record(name, sample, x, scores) for name, x in findings.items()}
    for name, finding in findings.items():
        if finding.credited:
            own = shares.get(finding.credited, {})
            records[name].shapley = {str(x): y.value for x, y in own.items()}
            records[name].shapley_margin = {str(x): y.margin for x, y in own.items()}
    parts = [x for x in records.values() if x.within]
    for step in written.steps:
        record, inner = records[step.name], [x for x in parts if x.within == step.name]
        record.definition = format_step(step)
        record.instead = next((x.instead for x in (record, *inner) if x.instead), "")
        if not inner or not record.sites:
            continue
        record.sites = names(site_set(Site.parse(y) for x in (record, *inner) for y in x.sites))
        record.is_evidence = any(x.is_evidence for x in (record, *inner))
        if short := [x.name for x in inner if x.verdict in ("partial", "not-found")]:
            record.reason += f" {sentences.part_falls_short(short)}"
            record.verdict = "partial" if record.is_evidence else "not-found"
            record.sites = record.sites if record.is_evidence else []
    return [records[step.name] for step in written.steps], parts


def _carries(score: ScoreRecord) -> bool:
    """Return whether a site passes, and holds more than the answer."""
    return estimate_of(score).reaches(PASSES) and score.strict >= PASSES.level


def _record(name: str, sample: Sample, finding: Finding, scores: list[ScoreRecord]) -> StepRecord:
    record = StepRecord(
        name=name,
        definition=format_step(sample.program.step(name)),
        verdict=STEP_VERDICTS.get(finding.level, "untestable"),
        reason=finding.reason,
        is_evidence=finding.is_evidence,
        instead=finding.instead,
        within=whole_of(name) if whole_of(name) != name else "",
    )
    variable, score = finding.place, finding.score
    if variable is None or score is None:
        return record
    record.score, record.interval, record.pairs = score.score, score.interval, score.pairs
    record.control, record.chance = score.control, score.chance
    record.tested_at, record.context = score.sites, score.context
    record.in_subspace, record.ranks = score.in_subspace, score.ranks
    if finding.credited:
        record.sites = names(site_set([*variable.upstream, *variable.location.sites]))
    record.indistinguishable_from = [x for x in variable.steps if x != name]
    record.tested_with = [] if are_copies(sample, variable.steps) else record.indistinguishable_from
    rows = (x for x in scores if {*x.steps} == {name, *record.tested_with} and _carries(x))
    record.carriers = [
        x.sites[0] for x in rows if len(x.sites) == 1 and x.sites[0] not in record.sites
    ]
    return record
