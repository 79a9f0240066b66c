import numpy as np
import pytest

import circuitmatch as cm
from analyses.programs import OUTPUT, strings
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.observed import Fit, Observed
from circuitmatch.discovery.ranking import Shortlist
from circuitmatch.discovery.writing import Draft
from circuitmatch.experiment.framing import framed
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.progress import silent


def draft(steps):
    return Draft(cm.parse_program(f"vocab a b c <bos>\n{steps}\n{OUTPUT.format('B')}"))


SHORT = draft("A := #[j <= i] Q_a\nB := A >= 3")
LONG = draft("A := #[j <= i] Q_a\nC := #[j <= i] Q_c\nB := A >= 3 or C >= 29")


def fit(wrong, agreement=None, coverage=1):
    return Fit(agreement or 1 - wrong / 20_000, coverage, np.arange(wrong))


def winner(*waves):
    model, settings = cm.compile(SHORT.program, 32), cm.Settings(sequences=600, brief=True)
    inputs = strings(SHORT.program.vocab, 600, 0)
    bound = framed(model, (None, None), None, None, SHORT.program, None, inputs, settings)
    shortlist = Shortlist(Observed(split_inputs(bound, settings).selection), silent)
    shortlist.take(waves, Budget(600))
    return next(iter(shortlist.best().items()))


def test_a_short_program_from_an_earlier_round_is_analysed_first():
    found, record = winner(({SHORT: fit(5)}, False), ({LONG: fit(5)}, True))
    assert (found, record.verdict) == (SHORT, "implements")


def test_a_clause_that_mends_one_input_does_not_win():
    assert winner(({SHORT: fit(1), LONG: fit(0)}, True))[0] == SHORT


@pytest.mark.parametrize(
    ("other", "expected"), [(fit(900, 0.92, 0.62), SHORT), (fit(900, 0.97), LONG)]
)
def test_where_nothing_fits_no_answer_is_better_than_wrong_ones(other, expected):
    assert winner(({SHORT: fit(900, 1, 0.45), LONG: other}, False))[0] == expected
