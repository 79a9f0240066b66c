"""The heads that a model needs, and the positions that each reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from jaxtyping import Float

from circuitmatch.discovery.families import Lookup
from circuitmatch.discovery.observed import Clock, Observed
from circuitmatch.explanation.catalogue import Reading
from circuitmatch.explanation.distances import Profile, Window
from circuitmatch.explanation.heads import Describer, needed
from circuitmatch.explanation.pairs import SMALL_ALPHABET, Pairs, Weights
from circuitmatch.explanation.split import Split
from circuitmatch.report.accounts import NOT_DESCRIBED
from circuitmatch.sites import Site, Sites

PREFIX: Window = 0, None

Checked = dict[Site, tuple[Reading, ...]]
"""The positions that each head reads, in the operation that can replace it."""

_STILL = 1e-8
_SHARP = 0.97
"""A head with this share of its attention in its windows counts nothing over the prefix."""
_CLEAR, _FAINT = 0.4, 0.1
_MOST_WINDOWS = 5
_LATEST = 0.8
_MATCHED_PAIRS = 100_000
_MOST_LOOKUPS = 4
_A_SEQUENCE = 0.1
"""A look-up must explain this much of one query's attention in each sequence."""


def varying(seen: Observed) -> Sites:
    """The heads and MLPs whose output is not constant."""
    sites = seen.model.sites_of("head", "mlp")
    few = seen.batch.take(np.arange(min(len(seen.batch), 32)))
    read = seen.model.run(few, read=sites, logits=False).activations
    return tuple(x for x in sites if seen.model.to_residual(x, read[x]).var(0).sum() > _STILL)


def needed_heads(seen: Observed, among: Sites, rng: np.random.Generator, clock: Clock) -> Checked:
    """As in a report's table of heads. Those of a large model are too many to try."""
    heads = tuple(x for x in among if x.kind == "head")
    if seen.model.is_large or not heads:
        return dict.fromkeys(heads, ())
    split = Split(seen.model, seen.sample, rng, agrees=False, effort=0.5)
    describers = {x: Describer(split, split, x) for x in heads}
    split.watch(heads := needed(describers, split))
    return {x: _readings(describers[x]) if clock.left else () for x in heads}


def _readings(describer: Describer) -> tuple[Reading, ...]:
    """None, unless they keep the model's answers and each is a count."""
    record, account = describer.describe()
    found = tuple(x.operation.reading for x in account if x.operation.reading)
    are_counts = all(x.window or x.in_step or x.match is not None for x in found)
    return found if are_counts and record.reads != NOT_DESCRIBED else ()


@dataclass(frozen=True, eq=False)
class Head:
    site: Site
    pairs: Pairs
    """The queries from which it can reach an answer."""
    attention: Weights
    checked: tuple[Reading, ...]

    @cached_property
    def profile(self) -> Profile:
        return Profile.of(self.pairs, self.attention)

    def windows(self, level: float) -> dict[Window, bool]:
        """The ranges that it may count over, and whether it clearly does."""
        found = self._proposed(level)
        # An operation may keep the answers from a start that is off, which attention then shows.
        ends = {far for (_, far), is_clear in found.items() if is_clear}
        checked = {x.window: True for x in self.checked if x.window and x.window[1] not in ends}
        return {x: y for x, y in (found | checked).items() if x != (0, 0)}

    def steps(self) -> list[tuple[int, int]]:
        """The moduli and remainders of the distance that it may count by."""
        found = [x.in_step for x in self.checked if x.in_step]
        period = self.profile.period()
        return [*dict.fromkeys([*found, *((period[0], x) for x in period[1])] if period else found)]

    def _proposed(self, level: float) -> dict[Window, bool]:
        """What it does at a special token is read apart, since those queries are few."""
        found = dict(self._windows(self.profile, level))
        batch, pairs = self.pairs.sample.batch, self.pairs
        for symbol in np.flatnonzero(~batch.vocab.sigma):
            own = (batch.symbols[pairs.query] == symbol) & ~pairs.is_sink
            if self.attention[own].sum() >= _CLEAR * len(batch):
                profile = Profile.of(pairs.where(own), self.attention[own])
                found = {x: False for x, y in self._windows(profile, level) if y} | found
        return found

    @staticmethod
    def _windows(profile: Profile, level: float) -> Iterator[tuple[Window, bool]]:
        windows = profile.windows(level)[:_MOST_WINDOWS]
        near, far = windows[0]
        # Few queries see far, so little attention lies beyond a long window whatever the head does.
        is_open = far is None or profile.height[far + 1 :].mean() > _FAINT * profile.height.max()
        if is_open or profile.share(windows[0]) < _SHARP:
            near = near if far is None and profile.share(windows[0]) >= _SHARP else 0
            # The current token is known without a head, so it may be counted or not.
            yield from {(0, None): False, (1, None): False, (near, None): True}.items()
        yield from ((x, profile.share(x) >= _CLEAR) for x in windows if x[1] is not None)

    @cached_property
    def reads_latest(self) -> bool:
        """Whether it reads the latest position of some kind, at no fixed distance."""
        pairs, batch = self.pairs, self.pairs.sample.batch
        if batch.vocab.sigma.sum() > SMALL_ALPHABET or self.profile.mass.max() >= _SHARP:
            return False
        # Keys come in order, so the last of each query and token is written last.
        last = np.zeros((len(pairs.cells), len(batch.vocab)), int)
        last[pairs.row, batch.symbols[pairs.key]] = pairs.key
        is_latest = last[pairs.row, batch.symbols[pairs.key]] == pairs.key
        read = self.attention * ~pairs.is_sink
        return bool(read[is_latest].sum() >= _LATEST * read.sum())

    def odds(self, near: int) -> Float[np.ndarray, "cell"]:
        """How far each key draws the first query that can read it away from the first token. It
        is NaN at a key that no query can read."""
        pairs, found = self.pairs, np.full(len(self.pairs.sample.batch.symbols), np.nan)
        rest = pairs.total(self.attention * pairs.is_sink)
        # Queries come in order, so in reverse the first is written last.
        own = np.flatnonzero(pairs.distance >= near)[::-1]
        drawn = self.attention[own]
        found[pairs.key[own]] = drawn / (drawn + rest[pairs.row[own]]).clip(1e-30)
        return found

    def lookups(self, parts: Sequence[Lookup], level: float) -> Iterator[Lookup]:
        """Choices of keys, of one part or two. Each explains attention that those before do not."""
        end = np.searchsorted(self.pairs.row, self.pairs.row[:_MATCHED_PAIRS][-1], "right")
        pairs = self.pairs.where(np.arange(len(self.attention)) < end)
        read, keys = (self.attention[:end] * ~pairs.is_sink), ~pairs.is_sink
        sequences = len(np.unique(pairs.sample.batch.sequence[pairs.query]))

        def overlap(mask: np.ndarray) -> Float[np.ndarray, "query"]:
            own = pairs.where(mask)
            even = 1 / np.bincount(own.row, minlength=len(own.cells))[own.row]
            return own.total(np.minimum(read[mask], even))

        masks = {x: x.selects(pairs) for x in parts}
        masks = {x: y for x, y in masks.items() if read[y].sum() >= level * _A_SEQUENCE * sequences}
        masks |= {x & y: masks[x] & masks[y] for x, y in combinations(masks, 2)}
        overlaps = {x: overlap(y) for x, y in masks.items()}
        ranges = [keys & pairs.within(*x) for x in (PREFIX, *self.windows(level))]
        best = np.max([overlap(x) for x in ranges], 0)
        for _ in range(_MOST_LOOKUPS if overlaps else 0):
            gains = {x: (y - best).clip(0).sum() for x, y in overlaps.items()}
            top = max(gains.values())
            if top < 2 * level * _A_SEQUENCE * sequences:
                return
            chosen = next(x for x in gains if gains[x] >= _SHARP * top)
            # A second part may matter at few queries, and yet decide the answer there.
            narrower = (x for x in overlaps if chosen.matches and {*chosen.matches} < {*x.matches})
            closest = max([chosen, *narrower], key=lambda x: overlaps[x].sum())
            best = np.max([best, overlaps[chosen], overlaps[closest]], 0)
            yield from dict.fromkeys([chosen, closest])


def read_heads(seen: Observed, sites: Sites, checked: Checked) -> list[Head]:
    """A head of the last layer matters only at the scored positions."""
    every, last = seen.pairs, seen.model.cfg.n_layers - 1
    attention = every.attention(seen.model, sites) if sites else {}
    scored, is_scored = Pairs.of(seen.sample, seen.cells), seen.batch.mask(seen.cells)[every.query]
    own = {
        x: (scored, y[is_scored]) if x.layer == last else (every, y) for x, y in attention.items()
    }
    return [Head(x, pairs, y, checked.get(x, ())) for x, (pairs, y) in own.items()]
