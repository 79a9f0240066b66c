"""The steps that a model computes, found a layer at a time: its heads' counts, then its MLP's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations, product

import numpy as np
import torch
from jaxtyping import Float

from circuitmatch.crasp import syntax as s
from circuitmatch.discovery import families, features, weights
from circuitmatch.discovery.booleans import booleans_in
from circuitmatch.discovery.budget import Budget
from circuitmatch.discovery.families import Lookup
from circuitmatch.discovery.features import Feature
from circuitmatch.discovery.heads import Checked, ObservedHead, read_heads
from circuitmatch.discovery.observed import Observed
from circuitmatch.discovery.synthesis import Marks, Pool, Query
from circuitmatch.discovery.tuning import (
    CLEAR_COST,
    GUESS_COST,
    HELD,
    HELD_COST,
    IS_SUM,
    LEADS,
    MISSED,
    UNCLEAR_COST,
)
from circuitmatch.experiment.linear import Span
from circuitmatch.experiment.sizes import multiplications
from circuitmatch.heads.pairs import SMALL_ALPHABET
from circuitmatch.heads.readings import PREFIX, Matching, Window
from circuitmatch.sites import Site, Sites

_MOST_TOKENS = 256
_MOST_BODIES = 8
_MOST_HELD = 8
_MOST_MIXED = 8
_MOST_GUESSES = 24
_MOST_PROBED = 10_000
"""The most dimensions of values and MLPs that are kept at every position, to be probed."""


@dataclass(frozen=True)
class Effort:
    level: float
    """Attention counts where it reaches this share of the head's greatest."""
    width: int
    """Of the beam of formulas."""
    share: float = 0.85
    """Of the budget that is left."""
    every_head: bool = False
    guesses: int = 0
    """Layers of counts to add that no head was seen to hold."""
    follows_heads: bool = False
    """Whether a count that a head clearly holds makes a program better. Others are left out."""


class Layers:
    """`pool` has the plain steps and `families` the others. `given` are there from the start."""

    def __init__(
        self,
        seen: Observed,
        sites: Sites,
        checked: Checked,
        effort: Effort,
        given: Sequence[Feature],
        rng: np.random.Generator,
        budget: Budget,
    ) -> None:
        self._seen, self._batch, self._effort = seen, seen.batch, effort
        self._rng, self._budget = rng, budget
        batch, model = seen.batch, seen.model
        self.pool, self.families = Pool(batch), [families.current(batch)]
        times = np.bincount(batch.symbols, minlength=len(batch.vocab))
        common = np.argsort(-times, kind="stable")[: min(np.count_nonzero(times), _MOST_TOKENS)]
        self._tokens = [features.token(batch, k) for k in sorted(common)]
        self._letters = [k for k in sorted(common) if batch.vocab.sigma[k]]
        self._singles = self.families[:1]
        """The families that give the token at some offset."""
        self._back: dict[int | None, Feature] = {0: self.families[0]}
        """The same, by that offset."""
        self._booleans: list[Feature] = []
        """Those that the residual stream holds, and so a later head can count."""
        self.windows = {PREFIX, Window(1, 1)}
        """The ranges that a head clearly reads, and those that are always tried."""
        self._lookups: list[Lookup] = []
        self._keep((x, True) for x in (*self._tokens, *given))
        heads = read_heads(seen, tuple(x for x in sites if x.kind == "head"), checked)
        stored = [x for x in sites if x.kind == "mlp"]
        stored += [x for head in heads if (x := model.values_of(head.site)) in model.sites and x]
        self._stored = stored if sum(map(model.width, stored)) <= _MOST_PROBED else []
        seen.scorer.read(self._stored)
        budget.spend("multiplication", 2 * multiplications(model, batch.lengths).sum())
        for layer in range(model.cfg.n_layers):
            own = (x for x in heads if x.site.layer == layer and (budget.left or not layer))
            self._keep([x for head in own for x in self._counts(head)])
            if (mlp := Site("mlp", layer)) in self._stored and budget.left:
                self._written(mlp)
        for _ in range(effort.guesses if budget.left else 0):
            self._keep([(x, False) for x in self._guesses()])

    def _activations(self, site: Site) -> Float[np.ndarray, "cell d"]:
        found = self._seen.scorer.activations(site, np.arange(len(self._batch.symbols)))
        self._budget.spend("value", 4 * found.numel())
        return found.cpu().numpy()

    def _keep(self, found: Iterator[tuple[Feature, bool]] | list[tuple[Feature, bool]]) -> None:
        """Add steps to the pool. Each comes with whether a site clearly holds it."""
        for feature, is_clear in sorted(found, key=lambda x: not x[1]):
            self._budget.spend("value", feature.values.size * (1 if feature.is_boolean else 8))
            if feature.indices:
                self._keep_family(feature)
                continue
            known = self.pool.add(feature, is_clear)
            if is_clear and known and known.is_boolean and known not in self._booleans:
                self._booleans.append(known)

    def _keep_family(self, family: Feature) -> None:
        if any(np.array_equal(family.values, x.values) for x in self.families):
            return
        self.families.append(family)
        self._keep([(families.contracted(x, family), family.is_boolean) for x in self._singles])
        if not family.is_boolean:
            # That a token has occurred claims less of a model than how often it has.
            occurs = families.at_least(family, 1)
            self._keep([(families.contracted(x, occurs), False) for x in self._singles])
        if family.is_boolean and family.gathers:
            self._singles.append(family)
            counts = [x for x in family.expr.walk() if isinstance(x, s.Count)]
            if family.inputs == (self.families[0],):
                self._back[counts[0].near] = family

    def _counts(self, head: ObservedHead) -> Iterator[tuple[Feature, bool]]:
        """Yield what it carries, over each range that it reads."""
        batch, windows = self._batch, head.windows(self._effort.level)
        self._budget.spend("pair", len(head.attention))
        self.windows.update(x for x in windows if windows[x])
        cargo = self._cargo(head, min((x.near for x in windows if windows[x]), default=0))
        bodies = self._bodies(*cargo) if cargo else {}
        clear = -UNCLEAR_COST if self._effort.follows_heads else CLEAR_COST
        for (window, is_read), (body, is_held) in product(windows.items(), bodies.items()):
            cost = clear if is_read and is_held else UNCLEAR_COST
            # An MLP can put in the current position, or take it out.
            if is_held and windows.get(replace(window, near=1 - window.near)):
                cost = min(cost, clear + CLEAR_COST)
            if cost < UNCLEAR_COST or not self._effort.follows_heads:
                count = features.counted(batch, body, window, cost)
                count.layer = head.site.layer
                yield count, is_read and is_held
        carried = [x for x in bodies if bodies[x]]
        for body, step, near in product(carried, head.steps(), (0, 1)):
            yield features.counted_in_step(batch, body, replace(step, near=near)), True
        for one, other in permutations(carried[:3] if head.reads_latest else [], 2):
            yield features.later(batch, one, other), False
        if len(self._letters) > 1:
            yield from ((x, True) for x in self._families(head, windows, cargo and cargo[0]))

    def _cargo(
        self, head: ObservedHead, near: int
    ) -> tuple[Span, Float[np.ndarray, "cell"]] | None:
        """Return what the head takes from each key, and how much that differs from resting.

        A head can select by its values or by its attention, so both are there.
        """
        model, batch = self._seen.model, self._batch
        if (site := model.values_of(head.site)) not in self._stored or not site:
            return None
        each = torch.eye(model.width(site), device=model.device)
        left, sizes, _ = np.linalg.svd(model.to_residual(head.site, each).cpu().numpy(), False)
        values = self._activations(site) @ (left * sizes)
        size = np.linalg.norm(values - values[batch.starts][batch.sequence], axis=1)
        odds, cells = head.odds(near), self._seen.counted
        if not len(cells := cells[~np.isnan(odds[cells])]):
            return None
        odds = np.nan_to_num(odds)
        both = np.column_stack([values, odds * np.sqrt(np.square(size[cells]).mean())])
        return Span(both, cells), size * odds

    def _bodies(self, cargo: Span, size: Float[np.ndarray, "cell"]) -> dict[Feature, bool]:
        """Return the Booleans that a head carries, and whether it clearly does."""
        values = [x.values for x in self._booleans]
        least = HELD - (0.5 - self._effort.level)
        found = [
            x for x, fit in zip(self._booleans, cargo.read(values), strict=True) if fit >= least
        ]
        if len(self._letters) > SMALL_ALPHABET and not found:
            return {}
        # A head that tells many tokens apart is for a family, and their subsets are no steps.
        if len(found) <= _MOST_BODIES or len(self._letters) <= _MOST_BODIES:
            found += self._unknown(cargo, found)
        shares = cargo.explained([x.values for x in found])
        bodies: dict[Feature, bool] = {}
        for k in np.argsort(-shares, kind="stable")[:_MOST_BODIES]:
            body, is_clear = found[k], shares[k] >= LEADS * shares.max()
            inside = body.values[cargo.cells]
            is_counted = size[cargo.cells][inside].mean() >= size[cargo.cells][~inside].mean()
            bodies[body] = is_clear and (is_counted or body in self._tokens)
            if is_clear and (body not in self._tokens or not is_counted):
                bodies[features.negated(body)] = not is_counted and body not in self._tokens
        return bodies | {features.always(self._batch): False}

    def _families(
        self, head: ObservedHead, windows: dict[Window, bool], cargo: Span | None
    ) -> Iterator[Feature]:
        """Yield a step for every token alike, where the head carries every token alike."""
        batch, singles = self._batch, self._singles
        is_small = cargo and len(self._letters) <= _MOST_BODIES

        def carries(family: Feature, gate: Feature | None = None) -> bool:
            if not (cargo and is_small):
                return not gate
            members = [family.values[:, k] & (gate.values if gate else True) for k in self._letters]
            fits = cargo.read([x for x in members if x.any()])
            return len(fits) > 1 and bool(fits.min() >= HELD - (0.5 - self._effort.level))

        tokens = [x for x in self._tokens if x.says in np.array(batch.vocab.tokens)[self._letters]]
        for window in windows:
            yield from (families.counted(batch, x, window) for x in singles[:1] if carries(x))
        parts, starts = self._parts(), [Lookup(gates=(x,)) for x in self._starts()]
        found, selected = list[Lookup](), [*head.lookups([*parts, *starts], self._effort.level)]
        behind = {self._back.get(x.back) for x in head.checked if isinstance(x, Matching)}
        selected += [Lookup(((singles[0], x),)) for x in singles if x in behind]
        # A look-up by several tokens cannot find the first few, so each needs a way of its own.
        selected += starts[: max((len(x.matches) for x in selected), default=0)]
        for single in singles[1:]:
            gates = [x for x in tokens if carries(single, x)]
            for window in (x for x in windows if not x.is_offset or windows[x]):
                is_whole = carries(single) and (is_small or window.is_offset)
                own = [None, *gates] if is_whole else gates
                yield from (families.counted(batch, single, window, x) for x in own)
            # A head that selects no keys may count every pair. A probe sees that only among few.
            if PREFIX in windows and (len(gates) == len(tokens) if is_small else not selected):
                found += [Lookup(((singles[0], x),)) for x in (single, singles[0])]
        found += selected
        # Two heads may each match one half of a key.
        found += [x & y for x in found for y in self._lookups if _are_halves(x, y)]
        self._lookups += found
        for lookup, carried, near in product(dict.fromkeys(found), singles, (0, 1)):
            if all(carried is not x for _, x in lookup.matches):
                yield lookup.found(self._seen.pairs, carried, near)

    def _parts(self) -> list[Lookup]:
        """Return what a query can ask of a key: an equal token, or a special one, at an offset."""
        batch, singles = self._batch, self._singles
        special = [k for k in np.unique(batch.symbols) if not batch.vocab.sigma[k]]
        gates = [families.member(x, batch, k) for x in singles for k in special]
        matches = [Lookup(((x, y),)) for x, y in product(singles, singles)]
        return [*matches, *(Lookup(gates=(x,)) for x in gates)]

    def _starts(self) -> list[Feature]:
        """Return tests for the first positions, from the offsets at which there is no token."""
        batch, singles, gates = self._batch, self._singles, list[Feature]()
        there = sorted(map(families.nonempty, singles[1:]), key=lambda x: -x.values.sum())
        for nearer, farther in zip([None, *there], there, strict=False):
            gate = features.negated(farther)
            gates.append(gate := features.both(nearer, gate) if nearer else gate)
            if len(places := np.unique(batch.position[gate.values & (batch.position > 0)])):
                gate.label = f"POSITION{places[0]}" if nearer else "START"
                gate.says = f"position {' or '.join(map(str, places))}"
        if len(singles) == 1:
            place = features.counted(batch, features.always(batch), PREFIX, UNCLEAR_COST)
            gates.append(features.compared(place, "==", 1))
            gates[-1].label, gates[-1].says = "START", "position 1"
        return gates

    def _written(self, mlp: Site) -> None:
        """Add to the pool the numbers and Booleans that an MLP adds to the stream."""
        is_last = mlp.layer == self._seen.model.cfg.n_layers - 1
        span = Span(self._activations(mlp), self._seen.cells if is_last else self._seen.counted)
        if len(self._letters) <= SMALL_ALPHABET and len(span.sizes):
            self._keep([(x, True) for x in (*self._sums(span), *self._mixed(span))])
            for found in self._unknown(span, self._booleans):
                self.pool.add_test(found)
                self._booleans.append(found)

    def _sums(self, span: Span) -> Iterator[Feature]:
        if len(numbers := self.pool.leading[-_MOST_MIXED:]) > 1:
            values = [x.values for x in numbers]
            spread = np.cov([x[span.cells] for x in values], bias=True)
            for found in weights.held_sums(span.missed(values), spread):
                terms = {numbers[k]: w for k, w in found.items() if w}
                sign = features.leaning(terms)
                number = features.weighted({x: w * sign for x, w in terms.items()})
                number.own_cost = min(number.own_cost, HELD_COST)
                yield number

    def _mixed(self, span: Span) -> Iterator[Feature]:
        """Yield choices between two numbers, if the MLP holds more of them than any sum does."""
        numbers, cells = self.pool.leading[-_MOST_MIXED:], span.cells
        options = [
            features.extreme(op, *x) for x in combinations(numbers, 2) for op in ("max", "min")
        ]
        tests = (
            self._booleans[: _MOST_MIXED // 2] + self._booleans[_MOST_MIXED // 2 :][-_MOST_MIXED:]
        )
        options += [features.chosen(test, *x) for x in permutations(numbers, 2) for test in tests]
        known = [x.values for x in (*self.pool.leading, *self._booleans)]
        while options and len(known) < len(self.pool.leading) + len(self._booleans) + 2:
            plain, values = Span(np.stack(known, 1), cells), [x.values for x in options]
            before = plain.read(values)
            after = Span(np.hstack([plain.everywhere, span.everywhere]), cells).read(values)
            is_held = (before < IS_SUM) & (1 - after < (1 - HELD) / 5 * (1 - before))
            options = [x for x, held in zip(options, is_held, strict=True) if held]
            if options:
                yield (best := options[int(np.argmax(span.read([x.values for x in options])))])
                known.append(best.values)

    def _unknown(self, span: Span, known: Sequence[Feature]) -> list[Feature]:
        """Return formulas for the site's Booleans, except for sums of the known ones."""
        found: list[Feature] = []
        care, failures = self._batch.mask(span.every), 0
        seeds = [x.values for x in self.pool.readable(span)]
        targets: list[Marks] = booleans_in(span, seeds, self._rng)
        while targets and len(found) < _MOST_HELD and failures < 3 and self._budget.left:
            if known or found:
                held = Span(np.stack([x.values for x in (*known, *found)], 1), span.cells)
                targets = [
                    x for x, fit in zip(targets, held.read(targets), strict=True) if fit < HELD
                ]
            if not targets:
                break
            target, *targets = sorted(targets, key=lambda x: self.pool.distance(x, care))
            query = Query(target, care, self._budget, width=1, most=4)
            formula, errors = self.pool.explain(query)
            if errors <= MISSED * query.rarer:
                for part in formula.lineage:
                    part.own_cost = min(part.own_cost, HELD_COST + part.own_cost / 5)
                found.append(formula)
            failures += errors > MISSED * query.rarer
        return found

    def _guesses(self) -> Iterator[Feature]:
        """Yield counts of the cheapest tests, alone and at each token, over the ranges seen."""
        batch, tokens = self._batch, self._tokens[:_MOST_BODIES]
        tests = sorted((x for x in self.pool.tests if x.inputs), key=lambda x: x.cost)
        tests = [*{x.values.tobytes(): x for x in reversed(tests[: 4 * _MOST_GUESSES])}.values()]
        tests = sorted(tests, key=lambda x: x.cost)[:_MOST_GUESSES]
        bodies = [*tokens, *tests, *(features.both(x, y) for x in tokens for y in tests)]
        for window in sorted(self.windows, key=lambda x: str((x.near, x.far))):
            yield from (features.counted(batch, x, window, GUESS_COST) for x in bodies)
            if len(self._letters) > 1:
                yield families.counted(batch, self._singles[0], window)
        for ours, theirs, carried in product(self._singles[:2], repeat=3):
            if theirs is not carried:
                yield Lookup(((ours, theirs),)).found(self._seen.pairs, carried, 1)


def _are_halves(one: Lookup, other: Lookup) -> bool:
    is_plain = len(one.matches) == len(other.matches) == 1 and not (one.gates or other.gates)
    return is_plain and not {*one.matches[0][:1]} & {*other.matches[0][:1]}
