"""What each needed head does: it is replaced by an operation, and the answers must stay.

Operations are fitted and chosen on the selection split, and measured on the test split.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
from jaxtyping import Bool

from circuitmatch.causal.metric import PASSES, wilson
from circuitmatch.data.batch import Cells
from circuitmatch.data.vocab import SEP
from circuitmatch.explanation.fitting import Fitter, Piece, pooled
from circuitmatch.explanation.operations import Regression
from circuitmatch.explanation.pairs import roles, separator
from circuitmatch.explanation.split import Result, Roles, Split
from circuitmatch.models import Edit
from circuitmatch.report.accounts import NOT_DESCRIBED, HeadRecord
from circuitmatch.sites import Site, Sites, joined, site_set

Account = tuple[Piece, ...]
"""One piece, or one for each side of `<sep>`."""

RESTORES = 0.5
"""An operation must undo this share of what the mean does to the outputs. Where other heads cover
for a head, any operation would keep the answers."""
_SPARE = 0.98
_KEPT_TIE, _RESTORED_TIE = 0.03, 0.05
_MOST_ROLES = 12
_IDLE = 0.05
_SIDES = (f"up to {SEP}", f"after {SEP}")


class Describer:
    def __init__(self, selection: Split, test: Split, head: Site) -> None:
        self.selection, self.test, self.head = selection, test, head
        self._controls: dict[Split, Result] = {}
        cells = selection.cells(head)
        outputs = selection.outputs(head, cells)
        self._means = [Regression.fit(selection.tokens(cells, x), outputs) for x in (False, True)]

    def mean(self, split: Split, cells: Cells | None = None) -> Edit:
        """The head at its mean for the current token. At some cells alone, it is the mean on
        their side of `<sep>`."""
        by_side, cells = cells is not None, split.cells(self.head) if cells is None else cells
        return split.edit(cells, self._means[by_side](split.tokens(cells, by_side)))

    def describe(self) -> tuple[HeadRecord, Account]:
        """The simplest account that holds, or else the one that restores most.

        Real inputs alone may not tell a look-up from a copy by position. So an account that leaves
        much of the head's effect, which edited inputs show, yields to one that leaves half as much.
        """
        if self.selection.model.is_large:
            fitter = self._fitter
            best = tuple(fitter.pieces(tables=False) or fitter.with_own_values()[:1])
            return self._record(best), best
        left, held = dict[Account, float](), list[Account]()
        for account in chain(self._plain(), self._others(held)):
            ((result, restored),) = self._measure(self.selection, [account])
            left[account] = 1 - restored
            if _holds(result, restored) and (not held or 2 * left[account] <= left[held[-1]]):
                held.append(account)
            if held and left[held[-1]] <= 1 - PASSES:
                break
        best = held[-1] if held else min(left, key=left.__getitem__)
        return self._record(best), best

    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self.selection, self.head, self._active)

    def _plain(self) -> Iterator[Account]:
        yield (self._choose(self._fitter.pieces(tables=False)),)
        is_after = np.isin(self._active, roles(self.selection.sample)[0][_is_after(self.selection)])
        if is_after.any() and not is_after.all():
            each = (
                Fitter(self.selection, self.head, self._active[x]) for x in (~is_after, is_after)
            )
            yield pooled([self._choose(x.pieces(tables=False)) for x in each], self.selection)

    def _others(self, held: list[Account]) -> Iterator[Account]:
        """Only while none has `held`. A table over distances or positions can imitate most, so it
        is tried last, and only if the answers depend on the head."""
        if not held and self.head.layer and (own := self._fitter.with_own_values()):
            yield (self._choose(own),)
        if not held and self.control(self.selection).kept.mean() < PASSES:
            yield (self._choose(self._fitter.pieces(tables=True)),)

    @cached_property
    def _active(self) -> Roles:
        """The roles at which the head's output matters."""
        split, cells = self.selection, self.selection.cells(self.head)
        role = roles(split.sample)[0][cells]
        every = np.unique(role)
        groups = [[x] for x in every] if len(every) <= _MOST_ROLES else []
        groups = groups or [every[every % 2 == k].tolist() for k in np.unique(every % 2)]
        if split.model.is_large or len(groups) == 1:
            return every
        edits = [self.mean(split, cells[np.isin(role, x)]) for x in groups]
        results = split.results([{self.head: x} for x in edits])
        most = max(x.moved for x in results)
        if most < _IDLE * self.control(split).moved:
            return every
        matter = (x.moved >= _IDLE * most or x.kept.mean() < _SPARE for x in results)
        return np.concatenate([x for x, is_used in zip(groups, matter, strict=True) if is_used])

    def _replaced(self, split: Split, account: Account) -> Edit:
        """Active positions that no piece covers are left as they are."""
        cells = split.cells(self.head)
        outputs = self._means[True](split.tokens(cells, by_side=True))
        is_active = np.isin(roles(split.sample)[0][cells], self._active)
        outputs[is_active] = split.outputs(self.head, cells[is_active])
        for piece in account:
            own, values = piece.outputs(split)
            outputs[np.searchsorted(cells, own)] = values
        return split.edit(cells, outputs)

    def control(self, split: Split) -> Result:
        if split not in self._controls:
            self._controls[split] = split.results([{self.head: self.mean(split)}])[0]
        return self._controls[split]

    def _measure(self, split: Split, accounts: Sequence[Account]) -> list[tuple[Result, float]]:
        """Each with the share of the control's effect that it undoes."""
        found = split.results([{self.head: self._replaced(split, x)} for x in accounts])
        return [(x, 1 - x.moved / max(self.control(split).moved, 1e-12)) for x in found]

    def _choose(self, options: list[Piece]) -> Piece:
        """The simplest that keeps as many answers as any, and leaves at most twice as much of the
        outputs unexplained."""
        if len(options) == 1:
            return options[0]
        measured = self._measure(self.selection, [(x,) for x in options])
        kept, restored = np.array([(x.kept.mean(), y) for x, y in measured]).T
        # Among few sequences, one more or less says nothing.
        is_close = kept >= kept.max() - max(_KEPT_TIE, 1.5 / self.selection.size)
        is_close &= (kept >= PASSES) | (kept.max() < PASSES)
        best = restored[is_close].max()
        least = min(max(1 - 2 * (1 - best) - _RESTORED_TIE, RESTORES), best)
        return options[int(np.argmax(is_close & (restored >= least)))]

    def _record(self, account: Account) -> HeadRecord:
        """With no account, the figures are those of the control."""
        ((result, restored),) = (
            self._measure(self.test, [account]) if account else [(self.control(self.test), 0)]
        )
        operations, holds = [x.operation for x in account], _holds(result, restored)
        interval = wilson(int(result.kept.sum()), len(result.kept))
        if any(x.is_table for x in operations):
            holds = holds and interval[0] > self.control(self.test).kept.mean()
        is_whole = holds and all(x.cargo for x in operations)
        in_crasp = all(x.in_crasp for x in operations)
        reads = _each([x.reading.words if x.reading else "no other token" for x in operations])
        carries = _each([x.cargo.words if x.cargo else NOT_DESCRIBED for x in operations])
        text = (
            _text([str(x) for x in operations])
            if all(x.cargo for x in operations)
            else f"its own values, from {reads}"
        )
        return HeadRecord(
            site=str(self.head),
            operation=text if is_whole else NOT_DESCRIBED,
            in_crasp=in_crasp if is_whole or (holds and not in_crasp) else None,
            kept=result.kept.mean(),
            interval=interval,
            control=self.control(self.test).kept.mean(),
            restored=restored,
            kept_edited=result.kept_edited.mean() if len(result.kept_edited) else None,
            sequences=len(result.kept),
            reads=reads if holds else NOT_DESCRIBED,
            carries=carries if holds else NOT_DESCRIBED,
            active=self._where(),
            absolute=holds and any(x.is_absolute for x in operations),
            overlap=self._overlap(account),
            closest="" if is_whole else text,
        )

    def _overlap(self, account: Account) -> float | None:
        shares, sizes = [], []
        for piece in account:
            if pattern := piece.operation.pattern:
                pairs = self.test.queries(self.head, piece.roles)
                attention = self.test.attention(self.head, pairs)
                shares.append(pairs.overlap(attention, pattern.weights(pairs)))
                sizes.append(len(pairs.cells) + 1)
        return float(np.average(shares, weights=sizes)) if shares else None

    def _where(self) -> str:
        sample, cells = self.selection.sample, self.selection.cells(self.head)
        cells = cells[sample.batch.place[cells] > 0]
        used = np.isin(roles(sample)[0][cells], self._active)
        after, symbols = _is_after(self.selection)[cells], sample.batch.symbols[cells]
        sides = dict(zip(_SIDES, (~after, after), strict=True))
        parts = []
        for words, side in sides.items() if not used.all() else ():
            tokens = [sample.batch.vocab.tokens[k] for k in np.unique(symbols[side & used])]
            at = "" if used[side].all() else f"at {joined(tokens, 6, ', ')}"
            if tokens:
                parts.append(at if side.all() else f"{at} {words}".strip())
        return ", and ".join(parts)


def needed(describers: dict[Site, Describer], split: Split) -> Sites:
    """The heads that are left when all that can be spared together are at their means."""
    means = {head: x.mean(split) for head, x in describers.items()}
    alone = {head: x.control(split) for head, x in describers.items()}
    spared: dict[Site, Edit] = {}
    for head in sorted(means, key=lambda x: alone[x].moved):
        more = spared | {head: means[head]}
        if alone[head].kept.mean() >= _SPARE and split.results([more])[0].kept.mean() >= _SPARE:
            spared = more
    return tuple(x for x in describers if x not in spared)


def strongest(describers: dict[Site, Describer], split: Split, most: int) -> Sites:
    """The heads whose mean moves the outputs most."""
    moved = {head: x.control(split).moved for head, x in describers.items()}
    return site_set(sorted(moved, key=lambda x: -moved[x])[:most])


def _is_after(split: Split) -> Bool[np.ndarray, "cell"]:
    at = separator(split.sample)
    return (at >= 0) & (at < split.sample.batch.place)


def _holds(result: Result, restored: float) -> bool:
    return bool(result.kept.mean() >= PASSES and restored >= RESTORES)


def _each(words: list[str]) -> str:
    if len(set(words)) < 2:
        return "".join(words[:1])
    return " and ".join(f"{x} ({side})" for x, side in zip(words, _SIDES, strict=True))


def _text(operations: list[str]) -> str:
    if len(set(operations)) < 2:
        return "".join(operations[:1])
    (before, _, one), (after, _, other) = (x.partition(" //") for x in operations)
    remark = f" //{one or other}" * bool(one or other)
    return f"#[j < i] Q[{SEP}] == 0 ? ({before}) : ({after}){remark}"
