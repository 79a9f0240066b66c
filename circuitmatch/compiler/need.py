"""At which current tokens each count can reach a scored output, read from the syntax alone."""

from collections import defaultdict

from circuitmatch.arguments import checked
from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s


@checked
def needed_tokens(program: Program) -> dict[tuple[str, s.Count], set[str]]:
    """Find the current tokens at which each count can reach a scored output.

    In `B := Q_a and P`, the count behind `P` matters only at `a`.

    Parameters
    ----------
    program
        A program with a vocabulary.

    Returns
    -------
    dict
        The tokens, by the step's name and the count. Counts of the predict lines are under
        `predict`, and a count that never matters is left out.

    Examples
    --------
    >>> list(needed_tokens(cm.load_program("examples/bin_majority.crasp")).values())[0]
    {'<sep>'}
    """
    assert program.vocab
    tokens = program.vocab.tokens
    found: defaultdict[tuple[str, s.Count], set[str]] = defaultdict(set)
    demands: defaultdict[str, set[str]] = defaultdict(set)

    def visit(owner: str, expr: s.Expr, token: str) -> None:
        if _decided(expr, token) is not None:
            return
        match expr:
            case s.Ref(name):
                demands[name].add(token)
            case s.Count(body):
                if (owner, expr) not in found:
                    for earlier in tokens:
                        visit(owner, body, earlier)
                found[owner, expr].add(token)
            case s.Conditional(test, then, other) if (holds := _decided(test, token)) is not None:
                visit(owner, then if holds else other, token)
            case _:
                for child in expr.children:
                    visit(owner, child, token)

    scoring = program.scoring or s.Scoring("token")
    roots = [x.expr for x in program.outputs if scoring.mode != "label"]
    for token in tokens:
        if scoring.where is None or _decided(scoring.where, token) is not False:
            for root in roots or [s.Ref(program.steps[-1].name)]:
                visit("predict", root, token)
    for step in reversed(program.steps):
        for token in demands[step.name]:
            visit(step.name, step.expr, token)
    return dict(found)


def _decided(expr: s.Expr, token: str) -> bool | None:
    """Return the value of a Boolean, if its own token tests settle it at this current token."""
    match expr:
        case s.Truth(value):
            return value
        case s.IsToken(symbol) if not symbol.is_index:
            return symbol.name == token
        case s.Not(body) if (value_inside := _decided(body, token)) is not None:
            return not value_inside
        case s.Logic(op, operands):
            values, decisive = {_decided(x, token) for x in operands}, op == "or"
            if decisive in values or None not in values:
                return decisive == (decisive in values)
    return None
