import pytest

from circuitmatch.records.report import StepRecord
from circuitmatch.records.tracking import CheckpointRecord
from circuitmatch.tracking.forming import forming, last_to_form

STATES = {
    "+": ("implemented", 0.98, (0.95, 1.0)),
    "~": ("partial", 0.88, (0.83, 0.93)),
    "-": ("not-found", 0.3, (0.2, 0.4)),
    "?": ("untestable", None, None),
}


def run(**steps):
    """Each step is written as one sign for each checkpoint."""
    points = []
    for k, signs in enumerate(zip(*steps.values(), strict=True)):
        records = [
            StepRecord(name=x, definition="", reason="", verdict=a, score=b, interval=c)
            for x, (a, b, c) in zip(steps, map(STATES.get, signs), strict=True)
        ]
        points.append(CheckpointRecord.model_construct(label=str(k), steps=records, parts=[]))
    found = forming(points)
    when = {x.steps[0]: (x.after, x.by) for x in found}
    return when, last_to_form(found, [x.label for x in points])


def test_a_step_forms_where_it_starts_to_stay_implemented():
    when, _ = run(A="-+-~+", B="+++++", C="--++~", D="?????")
    assert when == {"A": ("2", "4"), "B": (None, "0"), "C": ("1", None)}


@pytest.mark.parametrize(
    ("steps", "last"),
    [
        ({"A": "-+++", "B": "---+"}, ["B"]),
        ({"A": "-+++", "B": "--~+"}, ["B"]),
        ({"A": "-+++", "B": "-~~+"}, []),
        ({"A": "--++", "B": "--++"}, []),
        ({"A": "-+++", "B": "--++", "C": "----"}, []),
        ({"A": "-+++", "B": "--++", "C": "--++"}, ["B", "C"]),
    ],
)
def test_a_step_is_last_only_if_it_clearly_missed_when_the_others_had_formed(steps, last):
    assert run(**steps)[1] == last
