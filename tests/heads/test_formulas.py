"""An operation is printed as it was tested."""

from circuitmatch.crasp import syntax as s
from circuitmatch.heads.cargoes import Holding, Token
from circuitmatch.heads.operation import Operation
from circuitmatch.heads.readings import PREFIX
from circuitmatch.records.heads import HeadRecord
from circuitmatch.report import explaining


def test_a_count_of_one_token_is_not_printed_as_a_count_of_each():
    def count_of(token):
        return str(Operation(PREFIX, cargo=Holding(s.IsToken(s.Symbol(token)))))

    assert str(Operation(PREFIX, cargo=Token())) == "#[j <= i] Q[a]"
    assert [count_of(x) for x in "abw"] == [
        '#[j <= i] Q["a"]',
        '#[j <= i] Q["b"]',
        "#[j <= i] Q[w]",
    ]


def test_the_short_account_of_a_head_keeps_its_weights():
    weights = "weighted by the token at j: x 1, y 0.2"
    head = HeadRecord(
        site="L0H1",
        operation=f"#[j <= i] Q[a] // {weights}",
        weights=weights,
        in_crasp=True,
        kept=1,
        interval=(0.9, 1),
        control=0.5,
        restored=1,
        sequences=64,
        reads="the whole prefix",
        carries="the token",
    )
    assert explaining.brief(head) == f"L0H1 computes #[j <= i] Q[a] // {weights}"
