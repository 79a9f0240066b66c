"""Candidate steps with their values, and the operations of the language on plain ones."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count

import numpy as np

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.evaluator import OPS
from circuitmatch.data.batch import Batch
from circuitmatch.heads.readings import InStep, Window

_NUMBERS = count()
_FARTHEST = 20
"""Weights that double with each position pass a million beyond this."""


@dataclass(eq=False)
class Feature:
    """An expression over other features. With a `hint` for its name, it can become a step."""

    expr: s.Expr
    inputs: tuple["Feature", ...]
    values: np.ndarray
    """At every cell, and for a family at every symbol. It is empty if nothing reads it."""
    own_cost: float
    hint: str = ""
    says: str = ""
    """What it is, for a comment."""
    indices: tuple[s.Index, ...] = ()
    label: str = ""
    """A word for it in the names of steps that read it."""
    is_optional: bool = False
    """Whether it is written into the step that reads it, if there is just one."""
    layer: int | None = None
    """Of the head that it was read from."""

    def __post_init__(self) -> None:
        self.name, self.label = f"f{next(_NUMBERS)}", self.label or self.hint
        self.lineage: dict[Feature, None] = {y: None for x in self.inputs for y in x.lineage}
        self.lineage[self] = None

    @property
    def is_boolean(self) -> bool:
        return self.values.dtype == bool

    @property
    def cost(self) -> float:
        return sum(x.own_cost for x in self.lineage)

    @property
    def gathers(self) -> bool:
        return self.expr.has(s.Count) or self.expr.has(s.Periodic)

    def ref(self, *member: s.Symbol) -> s.Expr:
        if self.hint:
            return s.Ref(self.name, member)
        return s.IsToken(*member) if member else self.expr

    def step(self) -> s.Step:
        return s.Step(self.name, self.indices, self.expr, self.is_boolean)


def word(token: str) -> str:
    spelt = unicodedata.name(token[0], "token").lower().replace(" ", "_")
    return re.sub(r"\W", "", token, flags=re.ASCII) or re.sub(r"\W", "", spelt)


def token(batch: Batch, symbol: int) -> Feature:
    name = batch.vocab.tokens[symbol]
    expr = s.IsToken(s.Symbol(name))
    return Feature(expr, (), batch.symbols == symbol, 0.2, says=name, label=word(name))


def always(batch: Batch) -> Feature:
    values = np.ones(len(batch.symbols), bool)
    return Feature(s.Truth(True), (), values, 0.2, says="tokens", label="all")


def periodic(batch: Batch, modulus: int, remainder: int) -> Feature:
    hint = ("EVEN", "ODD")[remainder] if modulus == 2 else f"MOD{modulus}_{remainder}"
    says = f"whether the position is {remainder} modulo {modulus}"
    values = batch.position % modulus == remainder
    return Feature(s.Periodic(modulus, remainder), (), values, 1 + modulus / 40, hint, says)


def negated(x: Feature) -> Feature:
    return Feature(s.Not(x.ref()), (x,), ~x.values, 0.1, label=f"not_{x.label}")


def both(a: Feature, b: Feature) -> Feature:
    expr = s.Logic("and", (a.ref(), b.ref()))
    return Feature(expr, (a, b), a.values & b.values, 0.3, label=f"{a.label}_{b.label}")


def range_name(window: Window) -> str:
    """Return the start of the name of a count over this range."""
    if window.is_offset:
        return "PREV" if window.near == 1 else f"BACK{window.near}"
    if window.far is None:
        return "C"
    return f"BACK{window.near}TO{window.far}" if window.near else f"LAST{window.far + 1}"


def counted(batch: Batch, body: Feature, window: Window, cost: float) -> Feature:
    """Return the count of a test over a window. At a single offset it is a Boolean."""
    expr, values = window.expression(body.ref()), batch.counts(body.values, window.near, window.far)
    start, where = range_name(window), window.phrase
    is_plain = not body.inputs and not body.hint
    # A name that spelt out a nested test would be longer than the test.
    is_short = not any(x.inputs for x in body.inputs)
    hint = f"{start}_{body.label}" if is_short else {"C": "COUNT"}.get(start, start)
    if window.is_offset:
        says = f"whether the token {where} is {body.says}" if is_plain else f"the test, {where}"
        return Feature(s.Compare(">=", expr, s.Number(1)), (body,), values > 0, cost, hint, says)
    says = f"the number of {body.says if is_plain else 'positions that pass the test'} {where}"
    return Feature(expr, (body,), values, cost, hint, says, label=body.label if is_short else "")


def counted_in_step(batch: Batch, body: Feature, reading: InStep) -> Feature:
    """Return the count over the keys whose distance has a given remainder."""
    modulus, shift = reading.modulus, reading.shift
    values = np.zeros(len(batch.symbols), np.int32)
    for remainder in range(modulus):
        marks = body.values & (batch.position % modulus == (remainder - shift) % modulus)
        values += np.where(
            batch.position % modulus == remainder, batch.counts(marks, reading.near), 0
        )
    says = f"the number of {body.says or body.label} at distances of {shift} modulo {modulus}"
    cost, hint = 0.8 + reading.near / 20, f"EVERY{modulus}_{body.label}"
    return Feature(
        reading.expression(body.ref()), (body,), values, cost, hint, says, (), body.label
    )


def later(batch: Batch, one: Feature, other: Feature) -> Feature:
    """Return whether `one` held more recently than `other`, as far as a window can tell: each
    position outweighs all before it.

    The window is as wide as these inputs need.
    """
    cells, is_counted = np.arange(len(batch.place)), batch.position > 0
    last, rival = (np.maximum.accumulate(cells * (x.values & is_counted)) for x in (one, other))
    is_ahead = last > np.maximum(rival, batch.starts[batch.sequence])
    reach = min(int((cells - last)[is_ahead].max(initial=1)), _FARTHEST)
    weights = {(k, k): 2 ** (reach - k) for k in range(reach + 1)}
    sides = [added([(s.Count(x.ref(), *k), w) for k, w in weights.items()]) for x in (one, other)]
    ours, theirs = (
        sum(w * batch.counts(x.values, *k) for k, w in weights.items()) for x in (one, other)
    )
    says = f"whether {one.label} comes after {other.label} in the last {reach + 1} positions"
    hint, values = f"{one.label}_after_{other.label}", np.greater(ours, theirs)
    return Feature(s.Compare(">", *sides), (one, other), values, 1 + reach / 4, f"IS_{hint}", says)


def added(terms: Sequence[tuple[s.Expr, int]], constant: int = 0) -> s.Expr:
    """Return a weighted sum, with what is subtracted last."""
    signed = [(x if abs(k) == 1 else s.Scale(x, abs(k)), k) for x, k in terms]
    signed = sorted(signed, key=lambda x: x[1] < 0)
    if constant:
        signed.append((s.Number(abs(constant)), constant))
    if not signed or signed[0][1] < 0:
        signed.insert(0, (s.Number(0), 1))
    return reduce(lambda a, b: s.Arithmetic("+-"[b[1] < 0], a, b[0]), signed[1:], signed[0][0])


def weighted(terms: Mapping[Feature, int], constant: int = 0) -> Feature:
    if [*terms.values()] == [1] and not constant:
        return next(iter(terms))
    expr = added([(x.ref(), k) for x, k in terms.items()], constant)
    values = np.sum([k * x.values for x, k in terms.items()], 0) + constant
    cost = sum(0.15 + math.log2(abs(k)) / 10 for k in terms.values())
    ahead, behind = (
        " and ".join(x.label for x, k in terms.items() if k * sign > 0) for sign in (1, -1)
    )
    hint, says = ("LEAD", f"the lead of {ahead} over {behind}") if behind else ("SUM", "the total")
    return Feature(expr, tuple(terms), values, cost, hint, says, is_optional=True)


def leaning(terms: Mapping[Feature, int]) -> int:
    """Return the sign that makes a weighted sum mostly positive, as people write it."""
    return 1 if sum(k * x.values.mean() for x, k in terms.items()) >= 0 else -1


def compared(number: Feature, op: str, limit: int) -> Feature:
    expr, values = s.Compare(op, number.ref(), s.Number(limit)), OPS[op](number.values, limit)
    cost = 0.2 + abs(limit) / 200 + (0.15 if op == "==" else 0)
    start = "EXACT" if op == "==" else "SEEN" if limit == 1 and number.gathers else "ENOUGH"
    says = f"whether {number.says or number.label} is {'at least ' if op == '>=' else ''}{limit}"
    hint = f"{start}_{number.label}"
    return Feature(expr, (number,), values, cost, hint, says, is_optional=True)


def extreme(op: str, a: Feature, b: Feature) -> Feature:
    hint, which = ("MOST", "greater") if op == "max" else ("LEAST", "lesser")
    expr, values = s.Arithmetic(op, a.ref(), b.ref()), OPS[op](a.values, b.values)
    return Feature(expr, (a, b), values, 0.3, hint, f"the {which} count", is_optional=True)


def chosen(test: Feature, a: Feature, b: Feature) -> Feature:
    expr, values = (
        s.Conditional(test.ref(), a.ref(), b.ref()),
        np.where(test.values, a.values, b.values),
    )
    says = "the count that the test chooses"
    return Feature(expr, (test, a, b), values, 0.3, "CHOSEN", says, is_optional=True)
