"""Choosing, on the selection split, the causes that the test split will be asked about.

Four things change with length: the position ids, the distances, the number of keys and the size of
the counts. Each is varied alone, and gives at most one cause.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from circuitmatch.crasp import syntax as s
from circuitmatch.diagnosis import positions
from circuitmatch.diagnosis.attention import StrayAttention
from circuitmatch.diagnosis.blame import Stage
from circuitmatch.diagnosis.counts import (
    Clipped,
    LargerCounts,
    Limits,
    MoreKeys,
    first_errors_outside,
)
from circuitmatch.diagnosis.positions import POSITIONS, Adjusted, Moved, Shortened
from circuitmatch.diagnosis.suspects import Suggested, Suspect, difference, strongest
from circuitmatch.diagnosis.trials import Half, Trials
from circuitmatch.experiment.criteria import ACCOUNTS_FOR, SOUND_CONTROL, STILL_HELD
from circuitmatch.experiment.design import Design
from circuitmatch.experiment.encoder import Encoder
from circuitmatch.experiment.hypothesis import Location
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sizes import RELYING
from circuitmatch.models.adjusting import Sharper, has_table, reads_distances
from circuitmatch.sites import Sites, site_set


def suspects(
    selection: Half, stages: Sequence[Stage], heads: Sites, shortened: Shortened | None
) -> list[Suspect]:
    """Return the causes that this split suggests. `heads` may hold the program's counts."""
    blamed = [x for x in stages if x.is_blamed]
    found = _Search(selection, blamed, heads, shortened).run()
    found += [x for stage in blamed for x in strongest(selection, _attention(selection, stage))]
    return [suspect for suspect, _ in found]


class _Search:
    def __init__(
        self, selection: Half, blamed: Sequence[Stage], heads: Sites, shortened: Shortened | None
    ) -> None:
        self._half, self._blamed, self._heads, self._shortened = selection, blamed, heads, shortened
        # Of a model that runs through hooks, we know only whether it has a table.
        self._transformer = own = selection.model.transformer
        self._has_table = has_table(own) if own else POSITIONS in selection.model.sites
        self._reads_distances = reads_distances(own) if own else not self._has_table

    def run(self) -> list[Suggested]:
        half, counts = self._half, self._counts()
        left = [half.trained.value - x.figures["small_counts"] for _, x in counts]
        if left and left[0] < ACCOUNTS_FOR.level * half.loss:
            # With small counts, real inputs as long are right. Whatever harm a shift or a gap does
            # then comes from inputs that the model never meets.
            return counts
        if self._has_table and self._needs_its_ids():
            # No long input is free of late ids, so neither distances nor keys can be tried alone.
            return [*self._position_ids(), *counts]
        if self._has_table or self._reads_distances:
            return [*self._distances_and_keys(), *counts]
        return [*self._keys(None), *counts]

    def _needs_its_ids(self) -> bool:
        half, shift = self._half, Moved("untrained positions", "shift")
        shifted = shift.exact(half, half.short.sample, is_control=False)
        harm = half.as_loss(difference(half.short.exact(), shifted))
        return harm.value >= ACCOUNTS_FOR.level

    def _distances_and_keys(self) -> list[Suggested]:
        """More keys stand at longer distances. So they are tried only if those are seen to do no
        harm, or can be made short."""
        shortened = self._shortened
        if shortened and shortened.evidence.is_suggestive:
            return [(shortened.suspect, shortened.evidence), *self._keys(shortened.suspect)]
        gap = Moved("distances" if self._reads_distances else "turning positions", "gap")
        stretched = gap.measure(self._half)
        if not stretched.is_suggestive and stretched.figures["control"] >= SOUND_CONTROL.level:
            return self._keys(None)
        found: list[Suggested] = [(gap, stretched)] if stretched.is_suggestive else []
        if shortened and shortened.evidence.share.value > -ACCOUNTS_FOR.floor:
            found += self._keys(shortened.suspect)
        return found

    def _position_ids(self) -> list[Suggested]:
        """A model may need its first token at id 0, or its ids in step with its keys, which a
        shift or a gap would break. So what helps on long inputs is tried first."""
        half, replacing = self._half, [*positions.replacements(self._half)]
        for stage in self._blamed if self._transformer else ():
            replacing += positions.readers(half, stage)
        moving = [Moved("untrained positions", "shift"), Moved("untrained positions", "gap")]
        return strongest(half, replacing) or strongest(half, moving)

    def _keys(self, nearer: Adjusted | None) -> list[Suggested]:
        if not self._transformer:
            return []
        half = self._half
        pumped = MoreKeys("competing keys", nearer, None)
        if averaged := self._averaged():
            name, encoder = averaged
            pumped = MoreKeys("diluted count", nearer, encoder, step=name, sites=self._heads)
        sharper = (Adjusted("competing keys", Sharper(half.reach, x)) for x in (1, 2))
        return strongest(half, [pumped]) or strongest(half, sharper)

    def _averaged(self) -> tuple[str, Encoder] | None:
        """Return a compared count that the heads still hold at length, divided by the position."""
        half, short = self._half, self._half.repairer.short
        scorer, found = Scorer(half.model, short), {}
        compared = {
            name
            for expr in short.program.expressions
            for x in expr.walk()
            if isinstance(x, s.Compare) and not x.free
            for name in x.steps
        }
        for name in (x for x in self._growing() if x in compared and self._heads):
            design = Design(short, (name,), half.split.settings.seed, short.answered)
            encoder = Encoder(scorer, design, Location(self._heads))
            raw, fit = (
                encoder.transfer(half.long.sample, x).value for x in ("raw", "per-position")
            )
            if fit > max(raw, STILL_HELD.level) and np.ptp(design.values(name), 0).any():
                found[name] = encoder, fit
        blamed = {name for x in self._blamed for name in x.steps}
        best = max(found, key=lambda x: (x in blamed, found[x][1]), default=None)
        return None if best is None else (best, found[best][0])

    def _counts(self) -> list[Suggested]:
        half = self._half
        for of_each_count in (False, True):
            trained = Limits.of([half.repairer.short], of_each_count)
            if half.won_back(first_errors_outside(half, trained)).value < ACCOUNTS_FOR.level:
                continue
            at_length = Limits.of([half.repairer.short, half.long.sample], of_each_count)
            if found := strongest(half, [LargerCounts("count out of range", trained, at_length)]):
                return found
        return next(filter(None, (strongest(half, [x]) for x in self._clipped())), [])

    def _clipped(self) -> Iterator[Suspect]:
        """Yield each count that leaves its training range and is read by a blamed step, the latest
        first, and then all together."""
        repairer, long = self._half.repairer, self._half.long.sample
        short, own = repairer.short, {name for x in self._blamed for name in x.steps}
        # A head does not read its own output, so no term of a sum that it holds can overload it.
        failing = {site for x in self._blamed for site in x.repair.variable.location.sites}
        held_there = (x for x in repairer.variables if {*x.location.sites} <= failing)
        own |= {name for x in held_there if x.heads for name in x.steps}
        counts = [
            name
            for name in reversed(self._growing() if self._blamed else [])
            if not short.program.step(name).indices
            and name not in own
            and short.needs([name]).any()
        ]
        for names in [[x] for x in counts] + ([counts] if len(counts) > 1 else []):
            seen = {x: short.trace[x][short.needs([x])] for x in names}
            limits = {x: (int(values.min()), int(values.max())) for x, values in seen.items()}
            leaves = any(np.any(long.trace[x] != long.trace[x].clip(*limits[x])) for x in names)
            held = [
                x for x in repairer.variables if {*names} & {*x.steps} and repairer.can_write(x)
            ]
            if leaves and held and all(map(repairer.extrapolates, held)):
                repairs = tuple(map(repairer.writing, held))
                yield Clipped("count out of range", limits, repairs, step=names[0])

    def _growing(self) -> list[str]:
        """Return the counts that grow with length: all, or with blame those up to the blamed."""
        program = self._half.short.sample.program
        blamed = [name for x in self._blamed for name in x.steps]
        near = {x.name for name in blamed for x in program.lineage(name)} or set(program.ancestors)
        return [
            step.name
            for step in program.steps
            if step.name in near and not step.is_boolean and len(step.indices) < 2
            if any(
                isinstance(x.expr, s.Count) and x.expr.far is None
                for x in program.lineage(step.name)
            )
        ]


def _attention(half: Half, stage: Stage) -> Iterator[Suspect]:
    """Yield the stage's head whose attention strays most with length."""
    repairer = half.repairer
    prescribed = repairer.prescribed(stage.repair.variable)
    owners = (x.owner for x in stage.repair.sites if x.owner in prescribed)
    heads = site_set(x for x in owners if x and repairer.model.values_of(x))
    named = [x for x in heads if x in {y.owner for y in stage.sites}]
    each = [StrayAttention("attention", stage, heads, step=stage.step, sites=(x,)) for x in named]
    ideal = each and half.gain(each[0].repairs, stage.earlier).value >= ACCOUNTS_FOR.level
    if ideal and len(each) > 1:
        short, long = (
            Trials(repairer, RELYING.of(half.model, x.sample)) for x in (half.short, half.long)
        )
        each.sort(key=lambda x: x.astray(short).value - x.astray(long).value)
    yield from each[:1] if ideal else ()
