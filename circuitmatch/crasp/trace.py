"""One run of a program on a batch, with any steps overridden."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.dense import Table, Tabulator, is_crowded, is_tabular
from circuitmatch.crasp.evaluator import Domains, Evaluator, Values
from circuitmatch.crasp.points import Points, check_size, concat, pack
from circuitmatch.crasp.texts import Column, texts_of, to_html
from circuitmatch.data.batch import Batch, Cells, spans
from circuitmatch.errors import InputError, suggest

_SHOWN_SEQUENCES = 3

# Families this small are cheaper to enumerate than to solve, and tables this small are cached.
SMALL_FAMILY = 16
MAX_TABLE = 500_000
MAX_DENSE, _MOST_SYMBOLS = 16_000_000, 512
"""Up to these sizes, a crowded family is computed as a whole table."""


@dataclass(frozen=True)
class Borrowed:
    """A step's values in another run: cell `c` takes those of `cells[c]`, or its own at -1."""

    source: "Trace"
    cells: Int[np.ndarray, "cell"]


Override = Borrowed | np.ndarray | bool | int
"""An array has one entry a cell, and for a family one more axis of symbols an index."""


class Trace(Evaluator):
    """The values of every step, computed when asked for. `trace["C"]` has one a cell."""

    def __init__(
        self,
        steps: Iterable[s.Step],
        batch: Batch,
        base: "Trace | None" = None,
        overrides: Mapping[str, Override] | None = None,
    ) -> None:
        super().__init__(steps, batch)
        self._base = base
        self._overrides = {name: self._checked(name, x) for name, x in (overrides or {}).items()}
        self._tables: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._totals: dict[s.Expr, Values] = {}
        self._changed = set(self._overrides)
        self._by_token: set[str] = set()
        """Steps that the current token decides, so that one cell of each token stands for all."""
        self._dense: dict[str, Table | None] = {}
        """Families that are computed whole, once they are asked for."""
        size = len(batch.vocab)
        has_room = size <= _MOST_SYMBOLS and size * len(batch.symbols) <= MAX_DENSE
        for step in self.steps.values():
            is_worth = size <= SMALL_FAMILY or is_crowded(step.expr) or self._reads_dense(step.expr)
            if has_room and is_worth and len(step.indices) == 1 and is_tabular(step.expr):
                self._dense[step.name] = None
            is_local = not step.expr.has(s.Count) and not step.expr.has(s.Periodic)
            is_free = step.name not in self._overrides and (not base or step.name in base._by_token)
            if is_local and is_free and step.expr.steps <= self._by_token:
                self._by_token.add(step.name)
            if step.expr.steps & self._changed:
                self._changed.add(step.name)
            # Filling cheap steps in order keeps long programs from recursing deeply.
            if not step.indices and self._owns(step) and not step.expr.has(s.Quantifier):
                self[step.name]

    def override(self, overrides: Mapping[str, Override]) -> "Trace":
        """Return the run in which these steps have the given values, and later ones follow."""
        return Trace(self.steps.values(), self.batch, self, overrides)

    def __repr__(self) -> str:
        return f"Trace({', '.join(self.steps)} on {self.batch!r})"

    def _repr_html_(self) -> str:
        shown = min(len(self.batch), _SHOWN_SEQUENCES)
        page = "".join(to_html(self.columns(n)) for n in range(shown))
        if shown < len(self.batch):
            page += f"<p>and {len(self.batch) - shown:,} more sequences</p>"
        return page

    def plain(self, sequence: int) -> dict[str, Any]:
        """Return each step's values along a sequence. A family gives `{"a,b": value}`."""
        cells = self.batch.cells(np.array([sequence]))
        steps: dict[str, Any] = {}
        for name, step in self.steps.items():
            if not step.indices:
                steps[name] = self.at(name, cells).tolist()
                continue
            found, values = self.members(name, cells)
            columns = [found.bound[index.name] for index in step.indices]
            steps[name] = [{} for _ in cells]
            for row in np.lexsort(columns[::-1]):
                member = ",".join(self.batch.vocab.tokens[column[row]] for column in columns)
                steps[name][found.origin[row]][member] = values[row].item()
        return steps

    def columns(self, sequence: int) -> list[Column]:
        """Return the positions, the tokens and then each step of a sequence, as texts."""
        positions = self.batch.position[self.batch.cells(np.array([sequence]))]
        found = [("i", [str(i) for i in positions]), ("token", self.batch.tokens(sequence))]
        for name, values in self.plain(sequence).items():
            indices = ",".join(index.name for index in self.steps[name].indices)
            found.append((f"{name}[{indices}]" if indices else name, texts_of(values)))
        return found

    def __getitem__(self, name: str) -> Values:
        return self.at(name, np.arange(len(self.batch.symbols)))

    def at(self, name: str, cells: Cells, member: Iterable[str] = ()) -> Values:
        """Return a step, or the member of a family with these tokens as indices, at some cells."""
        symbols = tuple(s.Symbol(token) for token in member)
        if len(symbols) != len(self._step(name).indices):
            raise InputError(
                f"{name} has {len(self.steps[name].indices)} indices: read one member with "
                "trace.at(name, cells, tokens), or all with trace.members(name, cells)"
            )
        return self.value(s.Ref(name, symbols), Points.at(cells))

    def members(self, name: str, cells: Cells) -> tuple[Points, Values]:
        """Return the members that are not zero or false at the cells, and their values."""
        step = self._step(name)
        found = self.step_solve(step, Points.at(cells))
        return found, self.step_value(step, found)

    @property
    def accepts(self) -> list[bool | None]:
        """The last step at each sequence's last position, if that step is a plain Boolean."""
        *_, last = self.steps.values()
        if last.indices or not last.is_boolean:
            return [None] * len(self.batch)
        return list(self.at(last.name, np.flatnonzero(self.batch.is_last)).tolist())

    def value(self, expr: s.Expr, points: Points) -> Values:
        is_total = isinstance(expr, s.Quantifier) and expr.op != "all" and not expr.free
        if is_total and self._reads_dense(expr) and is_tabular(*expr.children):
            assert isinstance(expr, s.Quantifier)
            if expr not in self._totals:
                self._totals[expr] = Tabulator(self, self._table).total(expr)
            return self._totals[expr][points.cells]
        return super().value(expr, points)

    def step_value(self, step: s.Step, points: Points) -> Values:
        if self._base and not self._owns(step):
            return self._base.step_value(step, points)
        if step.name in self._dense:
            found = self._table(step)[points.cells, points.bound[step.indices[0].name]]
            return found.astype(_dtype(step), copy=False)
        given = self._overrides.get(step.name)
        member = [points.bound[index.name] for index in step.indices]
        if isinstance(given, np.ndarray):
            return given[(points.cells, *member)]
        if given is None:
            return self._computed(step, points)
        values: Values = np.empty(len(points), _dtype(step))
        lent, own = self._split(given, points.as_query())
        values[lent.origin] = given.source.step_value(step, lent)
        values[own.origin] = self._computed(step, own)
        return values

    def step_solve(self, step: s.Step, points: Points) -> Points:
        if self._base and not self._owns(step):
            return self._base.step_solve(step, points)
        domains = {x.name: self.domain(x) for x in step.indices if x.name not in points.bound}
        given = self._overrides.get(step.name)
        if domains and step.name in self._dense:
            members = np.flatnonzero(self._table(step, points.cells))
            rows, symbols = np.divmod(members, len(self.batch.vocab))
            return points.take(rows).bind(dict.fromkeys(domains, symbols))
        if isinstance(given, np.ndarray) or self._size(step) <= SMALL_FAMILY:
            every = self.solve(s.Truth(True), points, domains)
            return every.take(self.step_value(step, every) != 0)
        if step.name in self._by_token and not points.bound:
            return self._solve_by_token(step, points, domains)
        if given is None:
            return self.solve(step.expr, points, domains)
        lent, own = self._split(given, points.as_query())
        found = concat([given.source.step_solve(step, lent), self.solve(step.expr, own, domains)])
        return points.extend(found, domains)

    def is_plain_count(self, step: s.Step) -> bool:
        given = self._overrides.get(step.name)
        runs = [self._base, given.source if isinstance(given, Borrowed) else None]
        counted = isinstance(step.expr, s.Count) and not isinstance(given, np.ndarray)
        return counted and all(run.is_plain_count(run.steps[step.name]) for run in runs if run)

    def _owns(self, step: s.Step) -> bool:
        """Return whether this run has its own values of a step, or shares those of the base run."""
        return self._base is None or step.name in self._changed

    def _reads_dense(self, expr: s.Expr) -> bool:
        return not expr.steps.isdisjoint(self._dense)

    def _table(self, step: s.Step, cells: Cells | None = None) -> Table:
        """Return a family with one index, at some cells or at all.

        It is zero outside its domain.
        """
        if self._base and not self._owns(step):
            return self._base._table(step, cells)
        if step.name not in self._dense:
            cells = np.arange(len(self.batch.symbols)) if cells is None else cells
            found, values = self.members(step.name, cells)
            sparse: Table = np.zeros((len(cells), len(self.batch.vocab)), _dtype(step))
            sparse[found.origin, found.bound[step.indices[0].name]] = values
            return sparse
        if (table := self._dense[step.name]) is None:
            table = self._dense[step.name] = self._tabulated(step)
        return table if cells is None else table[cells]

    def _tabulated(self, step: s.Step) -> Table:
        given, tabulator = self._overrides.get(step.name), Tabulator(self, self._table)
        own = given if isinstance(given, np.ndarray) else tabulator.of(step.expr)
        table = np.broadcast_to(own, tabulator.shape) * self.domain(step.indices[0])
        if isinstance(given, Borrowed):
            lent = given.source._table(step, given.cells[given.cells >= 0])
            table = table.astype(np.result_type(table, lent), copy=False)
            table[given.cells >= 0] = lent
        return table

    def _size(self, step: s.Step) -> int:
        return int(len(self.batch.vocab) ** len(step.indices))

    @cached_property
    def _examples(self) -> Int[np.ndarray, "symbol"]:
        """A cell of each token, or -1."""
        cells = np.full(len(self.batch.vocab), -1)
        cells[self.batch.symbols] = np.arange(len(self.batch.symbols))
        return cells

    def _solve_by_token(self, step: s.Step, points: Points, domains: Domains) -> Points:
        wanted = self._examples[self.batch.symbols[points.cells]]
        found = self.solve(step.expr, Points.at(np.unique(wanted)), domains).distinct()
        first, last = (np.searchsorted(found.cells, wanted, side) for side in ("left", "right"))
        check_size(int((last - first).sum()))
        rows, members = spans(first, last - first)
        return points.take(rows).bind({name: found.bound[name][members] for name in domains})

    def _computed(self, step: s.Step, points: Points) -> Values:
        if step.indices and step.name in self._by_token:
            points = points.moved(self._examples[self.batch.symbols[points.cells]])
        size = self._size(step) * len(self.batch.symbols)
        if step.indices and size > MAX_TABLE:
            return self.value(step.expr, points)
        if step.name not in self._tables:
            self._tables[step.name] = np.zeros(size, _dtype(step)), np.zeros(size, bool)
        table, known = self._tables[step.name]
        member = [points.bound[index.name] for index in step.indices]
        keys = pack(points.cells, member, len(self.batch.vocab))
        missing = np.flatnonzero(~known[keys])
        if len(missing):
            new, first = np.unique(keys[missing], return_index=True)
            table[new] = self.value(step.expr, points.take(missing[first]))
            known[new] = True
        return table[keys]

    @staticmethod
    def _split(given: Borrowed, points: Points) -> tuple[Points, Points]:
        """Return the points that borrow, moved to the source's cells, and those that do not."""
        cells = given.cells[points.cells]
        return points.moved(cells).take(cells >= 0), points.take(cells < 0)

    def _step(self, name: str) -> s.Step:
        if name not in self.steps:
            raise InputError(f"the program has no step {name}{suggest(name, self.steps)}")
        return self.steps[name]

    def _checked(self, name: str, given: Override) -> Borrowed | np.ndarray:
        step = self._step(name)
        if isinstance(given, Borrowed):
            return given
        shape = (len(self.batch.symbols), *[len(self.batch.vocab)] * len(step.indices))
        if np.ndim(given) and np.shape(given) != shape:
            raise InputError(f"an override of {name} has shape {shape}, not {np.shape(given)}")
        return np.broadcast_to(np.asarray(given, _dtype(step)), shape)


def _dtype(step: s.Step) -> type:
    return bool if step.is_boolean else np.int64
