"""Candidate steps, and the program that some of them make."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.rewrite import with_children

_NUMBERS = count()
_LONGEST_NAME = 22


@dataclass(eq=False)
class Feature:
    """An expression over other features. With a `hint` for its name, it becomes a step."""

    expr: s.Expr
    inputs: tuple["Feature", ...] = ()
    hint: str = ""
    own_cost: float = 1.0
    indices: tuple[s.Index, ...] = ()
    is_boolean: bool = True
    values: np.ndarray | None = None
    """At every cell. Families have none."""
    note: str = ""
    """A word for it in others' names, if it has no hint."""

    def __post_init__(self) -> None:
        self.name = f"f{next(_NUMBERS)}"
        self.lineage: dict[Feature, None] = {y: None for x in self.inputs for y in x.lineage}
        self.lineage[self] = None

    @property
    def cost(self) -> float:
        return sum(x.own_cost for x in self.lineage)

    @property
    def label(self) -> str:
        """A word for it in the names of steps that read it."""
        return (
            self.hint
            or self.note
            or "_".join(word(x.name) for e in self.expr.walk() for x in e.symbols)
        )

    @property
    def data(self) -> np.ndarray:
        assert self.values is not None
        return self.values

    def ref(self, *member: s.Symbol) -> s.Expr:
        return s.Ref(self.name, member) if self.hint else self.expr

    def step(self) -> s.Step:
        return s.Step(self.name, self.indices, self.expr, self.is_boolean)


def word(token: str) -> str:
    return re.sub(r"\W", "", token) or "x"


def steps_of(features: Iterable[Feature]) -> list[Feature]:
    return [x for x in dict.fromkeys(y for x in features for y in x.lineage) if x.hint]


def assemble(frame: Program, outputs: list[s.Output], features: Iterable[Feature]) -> Program:
    """With readable names. For a label, the last feature is the output."""
    steps = steps_of(features)
    names: dict[str, str] = {}
    for step in steps:
        base = step.hint if len(step.hint) <= _LONGEST_NAME else step.hint.partition("_")[0]
        options = (base if k == 1 else f"{base}_{k}" for k in count(1))
        names[step.name] = next(x for x in options if x not in names.values())
    assert frame.scoring
    return replace(
        frame,
        steps=tuple(
            replace(x.step(), name=names[x.name], expr=renamed(x.expr, names)) for x in steps
        ),
        outputs=tuple(
            replace(x, expr=renamed(x.expr, names))
            for x in outputs
            if frame.scoring.mode != "label"
        ),
        source="",
    )


def renamed(expr: s.Expr, names: Mapping[str, str]) -> s.Expr:
    if isinstance(expr, s.Ref):
        return replace(expr, name=names[expr.name])
    return with_children(expr, [renamed(x, names) for x in expr.children])
