"""When each step forms, and which is last."""

from collections.abc import Sequence

from circuitmatch.experiment.criteria import PASSES
from circuitmatch.records.report import StepRecord
from circuitmatch.records.tracking import CheckpointRecord, Forming


def forming(checkpoints: Sequence[CheckpointRecord]) -> list[Forming]:
    """Return an entry for each set of steps that are tested as one throughout.

    A step answers for the counts inside it, so those have entries only if it was never tested.
    """
    labels = [x.label for x in checkpoints]
    tested = {step.name for x in checkpoints for step in x.steps if not _is_untested(step)}
    found: list[Forming] = []
    for series in zip(*([*x.parts, *x.steps] for x in checkpoints), strict=True):
        if all(map(_is_untested, series)) or series[0].within in tested:
            continue
        if twin := next((x for x in found if _are_one(x.steps[0], series)), None):
            twin.steps.append(series[0].name)
            continue
        by = len(series)
        while by and series[by - 1].verdict == "implemented":
            by -= 1
        missing = [k for k in range(by) if _clearly_misses(series[k])]
        found.append(
            Forming(
                steps=[series[0].name],
                by=labels[by] if by < len(series) else None,
                after=labels[missing[-1]] if missing else None,
            )
        )
    return found


def last_to_form(found: Sequence[Forming], labels: Sequence[str]) -> list[str]:
    """Return the steps that still clearly missed when all the others had formed.

    There are none unless every step forms, and some step forms before them.
    """
    formed = [(x, labels.index(x.by)) for x in found if x.by is not None]
    if len(formed) < len(found) or not formed:
        return []
    latest = max(by for _, by in formed)
    late = [x for x, by in formed if by == latest]
    others = [by for _, by in formed if by < latest]
    if others and all(x.after is not None and labels.index(x.after) >= max(others) for x in late):
        return [name for x in late for name in x.steps]
    return []


def _is_untested(step: StepRecord) -> bool:
    return step.score is None and step.verdict == "untestable"


def _are_one(other: str, series: Sequence[StepRecord]) -> bool:
    scored = [x for x in series if x.score is not None]
    return bool(scored) and all(other in x.indistinguishable_from for x in scored)


def _clearly_misses(step: StepRecord) -> bool:
    if step.interval is None:
        return step.verdict == "not-found"
    return step.interval[1] < PASSES.level
