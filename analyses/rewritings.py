"""Wrong programs that are made by rewriting the one that a model runs."""

import random
from collections.abc import Iterator
from dataclasses import replace

import circuitmatch as cm
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import neighbours, with_children

CLAUSES = 60


def near_misses(program: cm.Program, rng: random.Random) -> Iterator[cm.Program]:
    """One offset, modulus, threshold or strictness moved by one."""
    variants = [x.program for x in neighbours(program)]
    yield from rng.sample(variants, len(variants))


def detours(program: cm.Program, rng: random.Random) -> Iterator[cm.Program]:
    """The same answers, by way of a count that the original never has."""
    assert program.vocab
    options = []
    for k, step in enumerate(program.steps):
        is_test = isinstance(step.expr, s.Compare)
        count = step.expr.children[0] if is_test else step.expr
        if not isinstance(count, s.Count):
            continue
        member = tuple(s.Symbol(x.name, True) for x in step.indices)
        one, other = s.Ref("X", member), s.Ref("Y", member)
        token = s.IsToken(s.Symbol(program.vocab.tokens[0]))
        halves = [s.Periodic(2, 0), s.Compare(">=", s.Count(token, 1, 1), s.Number(1))]
        ways: list[tuple[list[s.Expr], s.Expr]] = [
            (
                [replace(count, body=s.Logic("and", (count.body, x))) for x in (half, s.Not(half))],
                s.Arithmetic("+", one, other),
            )
            for half in halves
        ]
        if count.near == count.far and count.near > 1:
            shorter = replace(count, near=count.near - 1, far=count.near - 1)
            ways.append(([shorter], s.Count(s.Compare(">=", one, s.Number(1)), 1, 1)))
        for exprs, whole in ways:
            new = [
                s.Step(name, step.indices, x, False) for name, x in zip("XY", exprs, strict=False)
            ]
            expr = with_children(step.expr, [whole, step.expr.children[1]]) if is_test else whole
            steps = (*program.steps[:k], *new, replace(step, expr=expr), *program.steps[k + 1 :])
            options.append(replace(program, steps=steps, source=""))
    yield from rng.sample(options, len(options))


def rare_clauses(program: cm.Program, rng: random.Random) -> Iterator[cm.Program]:
    """One Boolean step with an exception: a count's exact value, a trigram, or a rare position."""
    assert program.vocab
    letters = [
        x for x, plain in zip(program.vocab.tokens, program.vocab.sigma, strict=True) if plain
    ]
    plain = [(k, x) for k, x in enumerate(program.steps) if not x.indices]
    tests = [(k, x) for k, x in plain if x.is_boolean]

    def token() -> s.Expr:
        return s.IsToken(s.Symbol(rng.choice(letters)))

    for k, step in rng.choices(tests, k=CLAUSES) if tests else ():
        modulus = rng.randint(7, 23)
        back = [s.Compare(">=", s.Count(token(), n, n), s.Number(1)) for n in (1, 2)]
        clauses: list[s.Expr] = [
            s.Logic("and", (token(), s.Periodic(modulus, rng.randrange(modulus)))),
            s.Logic("and", (token(), *back)),
        ]
        clauses += [
            s.Compare("==", s.Ref(x.name), s.Number(rng.randint(0, 18)))
            for n, x in plain
            if n < k and not x.is_boolean
        ]
        clause = rng.choice(clauses)
        expr = rng.choice(
            [s.Logic("or", (step.expr, clause)), s.Logic("and", (step.expr, s.negate(clause)))]
        )
        steps = (*program.steps[:k], replace(step, expr=expr), *program.steps[k + 1 :])
        yield replace(program, steps=steps, source="")
