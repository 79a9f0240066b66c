"""Where a step may be, given the steps before it, and which of the sites that pass holds it."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from circuitmatch.alignment import hypotheses
from circuitmatch.alignment import settings as limits
from circuitmatch.alignment.findings import Finding, Level, Placement
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.scores import Bench
from circuitmatch.alignment.search import among_leaders, find_sites, leaner
from circuitmatch.alignment.writing import Writer
from circuitmatch.crasp import syntax as s
from circuitmatch.probes.directions import Directions
from circuitmatch.sites import Site, Sites

_AS_WELL = 0.15
"""A later MLP is preferred only if a probe reads the step this much better there."""


class Placer:
    """Searches for some steps in one experiment. It sees only the selection split."""

    def __init__(
        self,
        writer: Writer,
        steps: Steps,
        findings: Mapping[str, Finding],
        avoid: Sites,
        skipped: Collection[Site],
    ) -> None:
        """It keeps off the heads of `avoid` altogether, and off the `skipped` sites themselves."""
        self._writer, self._steps, self._findings = writer, steps, findings
        self._experiment, self._sample = writer.experiment, writer.experiment.samples[0]
        self._program = program = self._sample.program
        self._before = frozenset().union(*(program.ancestors[x] for x in steps)).difference(steps)
        self._placed = {
            name: x.place
            for name, x in findings.items()
            if name in self._before and x.level == Level.IMPLEMENTED and x.place
        }
        avoided = {site.owner or site for site in avoid}
        self._allowed = tuple(
            site
            for site in self._allowed_sites()
            if (site.owner or site) not in avoided and site not in skipped
        )

    def _search(self, whole: bool) -> Placement | None:
        """The best place, or the closest miss. Without `whole`, only directions are tried."""
        select, steps = self._experiment.select, self._steps
        if (ranked := self._experiment.ranked.get(steps)) is not None:
            leaders = among_leaders(
                select, steps, [x for x in ranked if whole and x in self._allowed]
            )
            return Placement(self._experiment, steps, leaders, leaders) if leaders else None
        bench, options = find_sites(select if whole else None, self._narrowed, steps, self._allowed)
        if bench is None:
            return None
        first = sites = options[0]
        if len(options) > 1 and not first[0].is_read and bench.passes(steps, first):
            # Interchange cannot choose between these, as for counts that sum to the place.
            first = sites = max(options, key=lambda x: self._directions[0].at(x).fit)
        if bench.strict(steps, sites) >= limits.PASSES:
            bench, sites = self._own_mlp(sites) or (bench, sites)
        return Placement(
            self._experiment, steps, sites, first, None if bench is select else self._directions
        )

    def options(self, whole: bool) -> list[Placement]:
        """The best place without its weakest members, and then with them."""
        place, select = self._search(whole), self._experiment.select
        if place is None or place.sites != place.first or self._experiment.ranked:
            return [place] if place else []
        bench = select.narrowed(place.within[0].basis) if place.within else select
        lean = leaner(bench, self._steps, place.sites)
        return [*[replace(place, sites=lean, first=lean)] * (lean != place.sites), place]

    @property
    def _directions(self) -> tuple[Directions, Directions]:
        return self._writer.directions(self._steps)

    def _narrowed(self, sites: Sites) -> tuple[Bench, Sites]:
        """A bench that swaps only the steps' directions, and those of the sites that have any."""
        select = self._experiment.select
        useful = tuple(
            site
            for site in sites
            if len(self._steps) == 1
            and (site.kind == "head" or (site.kind == "mlp" and select.moves_answers(site)))
            and self._directions[0].holds(site, limits.READABLE)
        )
        return select.narrowed(self._directions[0].basis), useful

    def _own_mlp(self, first: Sites) -> tuple[Bench, Sites] | None:
        """Sites that hold a step's inputs pass for it too. Prefer an MLP that holds the step."""
        program, steps, select = self._program, self._steps, self._experiment.select
        if len(steps) > 1 or first[0].is_read or self._renames_input():
            return None
        has_count = any(program.step(x).expr.has(s.Count) for x in self._before)
        if first[0].kind == "head" and not has_count:
            return None
        # Sites that others share through directions can hold this step as well.
        taken = {site for x in self._placed.values() if not x.within for site in x.sites}
        mlps = tuple(
            x
            for x in self._allowed
            if x.kind == "mlp" and x.depth >= first[-1].depth and x not in taken
        )
        options: dict[Sites, Bench] = {}
        for site in mlps:
            if select.strict(steps, (site,)) >= limits.PASSES:
                options[site,] = select
                continue
            narrowed, useful = self._narrowed((site,))
            if useful and narrowed.strict(steps, useful) >= limits.PASSES:
                options[useful] = narrowed
        inputs = {x.sites for x in self._placed.values()}
        options = {x: bench for x, bench in options.items() if x not in inputs} or options
        if not options or list(options) == [first]:
            return None
        fit = {sites: self._directions[0].at(sites).fit for sites in (first, *options)}
        if max(fit[x] for x in options) < fit[first] - limits.TIE:
            return None
        best = next(x for x in options if fit[x] >= max(map(fit.__getitem__, options)) - _AS_WELL)
        return options[best], best

    def _renames_input(self) -> bool:
        """Whether it equals the one step that it reads, as `C >= 1` does if C is 0 or 1."""
        step, trace = self._program.step(self._steps[0]), self._sample.trace
        cells = self._writer.design(self._steps).cells[self._sample][:200]

        def entries(name: str) -> np.ndarray:
            found, values = trace.members(name, cells)
            rows = np.stack(
                [*(found.bound[x.name] for x in trace.steps[name].indices), values, found.cells]
            )
            return rows[:, np.lexsort(rows)]

        return len(step.expr.steps) == 1 and np.array_equal(
            entries(*step.expr.steps), entries(step.name)
        )

    def _counts_found(self) -> bool:
        """An MLP with the answer says nothing of counts that were found in no head."""
        design = self._writer.design(self._steps)
        telling = any(map(design.says_more_than_answer, self._steps))
        return all(
            x.level != Level.NOT_FOUND and not (telling and x.level == Level.PARTIAL)
            for name, x in self._findings.items()
            if name in self._before and self._program.step(name).expr.has(s.Count)
        )

    def _allowed_sites(self) -> Sites:
        """Only attention can count, and what a head reads is never the answer."""
        program, steps, experiment = self._program, self._steps, self._experiment
        decides = experiment.decides_answer(steps)
        kinds = {"head"} if decides else {"head", "q", "k", "v", "kv"}
        counts = any(program.step(x).expr.has(s.Count) for x in steps)
        if not counts and (not decides or self._counts_found()):
            kinds.add("mlp")
        if all(hypotheses.restates_token(program, x) for x in steps):
            kinds = kinds - {"head"} | {"embed"}
        elif any(hypotheses.uses(program, x, s.Periodic) for x in steps):
            kinds.add("pos")
        earliest = max((x.first[-1].depth for x in self._placed.values()), default=(0, 0))
        sites = [
            x
            for x in experiment.ranked.get(steps, experiment.swept)
            if x.kind in kinds and x.depth >= earliest
        ]
        if any(hypotheses.uses(program, x, s.Count) for x in steps):
            # A first-layer query sees one token.
            sites = [x for x in sites if (x.kind, x.layer) != ("q", 0)]
        if counts:
            # A head cannot count what its own layer's attention gathers.
            gathered = [
                x.first[-1].layer
                for name, x in self._placed.items()
                if program.step(name).expr.has(s.Count)
            ]
            sites = [x for x in sites if x.layer > max(gathered, default=-1)]
        return tuple(x for x in sites if self._precedes_readers(x))

    def _precedes_readers(self, site: Site) -> bool:
        program, steps = self._program, self._steps
        if hypotheses.counted(program, self._sample.readout).intersection(steps):
            # What is counted must be there before the last attention layer reads it.
            last = self._experiment.models[0].sites_of("head")[-1]
            if site.depth >= last.depth:
                return False
        return all(
            site.depth < x.place.sites[-1].depth
            for name, x in self._findings.items()
            if x.level == Level.IMPLEMENTED and x.place and program.ancestors[name] & set(steps)
        )
