"""What a passing score shows. `docs/method.md` gives the reason for each rule."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from circuitmatch.alignment import hypotheses
from circuitmatch.alignment import settings as limits
from circuitmatch.alignment.counterfactuals import Pairs
from circuitmatch.alignment.findings import Finding, Level, Placement, grade
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.statistics import Mask, wilson
from circuitmatch.alignment.writing import Writer
from circuitmatch.crasp import Borrowed
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.printer import format_step
from circuitmatch.crasp.readout import Answers
from circuitmatch.crasp.rewrite import nearby_windows
from circuitmatch.probes.encoder import misses
from circuitmatch.sites import Sites, site_set

_REASONS = {
    Level.IMPLEMENTED: "Swapping the sites does what swapping the step does.",
    Level.PARTIAL: "Swapping the sites follows the step well above chance, but not reliably.",
    Level.NOT_FOUND: "No site or set of sites that could compute it behaves like it.",
    Level.UNTESTED: "The score is too uncertain to judge; give more inputs or pairs.",
}


def own_cases(pairs: Pairs, name: str, steps: Steps) -> Mask:
    """Where swapping the step too changes the effect of swapping the rest of its group."""
    whole, rest = map(pairs.counterfactual, (steps, tuple(x for x in steps if x != name)))
    return (whole.changed | whole.unchanged) & (whole.answers != rest.answers)


class Evidence:
    """Scores one step at one place, on the reporting split. `idle` steps play no part."""

    def __init__(self, writer: Writer, name: str, place: Placement, idle: Collection[str]) -> None:
        self._writer, self._name, self._place, self._idle = writer, name, place, idle
        self._experiment = writer.experiment
        self._program = writer.experiment.samples[0].program

    def weigh(self) -> Finding:
        place, experiment = self._place, self._experiment
        score = place.trial.record(place.steps, place.sites)
        level = grade(score)
        reason = _REASONS[level]
        if place.within and level >= Level.PARTIAL:
            reason += " Only the directions that a probe of it reads were swapped."
        if level == Level.PARTIAL and (score.same_token or 0) >= limits.PASSES:
            reason += f" It scores {score.same_token:.2f} where the current token is the same."
        finding = Finding(level, reason, place, score, level >= Level.PARTIAL)
        if experiment.pairing.shifted and self._counts:
            if level < Level.IMPLEMENTED:
                reason = "On these inputs it depends on the place alone, which any model is given."
                return Finding(Level.IDLE, reason, counts_places=True)
            if not hypotheses.uses(self._program, self._name, s.IsToken):
                return replace(_noted(finding, "It depends on the place alone."), is_evidence=False)
        if level < Level.PARTIAL:
            return finding
        if self.comes_free():
            return _demoted(
                finding,
                Level.CONFOUNDED,
                f"On these inputs the current token and its place give it, so {place.where} may "
                "pass by holding those.",
            )
        if level == Level.IMPLEMENTED and (other := self._better_hypothesis()):
            return _demoted(finding, Level.PARTIAL, other)
        if level == Level.IMPLEMENTED and (elsewhere := self._held_elsewhere(score.score)):
            return replace(_demoted(finding, Level.PARTIAL, elsewhere), is_misplaced=True)
        if simpler := self._only_simpler(finding):
            return simpler
        if self._is_whole_context:
            remark = "These sites are the whole context, so they do not show where it is computed."
            finding = _noted(finding, remark)
        if len(place.steps) > 1:
            if merged := self._only_combined(finding):
                return merged
            finding = replace(finding, holders=self._holders())
        if experiment.decides_answer(place.steps):
            return self._beyond_answer(finding)
        return self._own_part(finding) if len(place.steps) > 1 else finding

    @property
    def _counts(self) -> bool:
        """Whether it rests on a count that plays a part on these inputs."""
        lineage = self._program.lineage(self._name)
        return any(x.expr.has(s.Count) for x in lineage if x.name not in self._idle)

    @property
    def _is_whole_context(self) -> bool:
        first = (x for x in self._experiment.models[0].sites_of("kv") if x.layer == 0)
        return self._place.sites == tuple(first)

    @property
    def _answers(self) -> np.ndarray:
        return self._place.trial.real.outcome(self._place.sites).answers

    def comes_free(self) -> bool:
        """Whether a model could have a step that should take work from its embeddings alone."""
        if hypotheses.restates_token(self._program, self._name):
            return False
        # Under offsets a position embedding does not give the place.
        and_place = self._counts and not self._experiment.pairing.n_ctx
        design = self._writer.design((self._name,))
        return design.follows_from_token(self._name, and_place, limits.MIN_CASES)

    def _better_hypothesis(self) -> str | None:
        """A step can pass by being much like what the sites hold. Look where the two differ."""
        own, answers = (
            self._experiment.report.pairs.counterfactual(self._place.steps),
            self._answers,
        )
        valid = own.changed | own.unchanged
        if (answers == own.answers)[valid].all():
            return None
        for label, other in self._lookalikes():
            cases = valid & (other != own.answers)
            followed = int((answers == other)[cases].sum())
            if cases.any() and wilson(followed, cases.sum())[0] > 0.5:
                return (
                    f"It passes, but the sites hold {label}: the model follows that at {followed} "
                    f"of the {cases.sum()} positions where the two differ."
                )
        return None

    def _lookalikes(self) -> Iterator[tuple[str, Answers]]:
        """The counterfactuals of later steps, and of a count whose range is one position off."""
        step, pairs = self._program.step(self._name), self._experiment.report.pairs
        for later in self._experiment.testable:
            if len(later) == 1 and step.name in self._program.ancestors[later[0]]:
                yield later[0], pairs.counterfactual(later).answers
        if step.indices or not isinstance(step.expr, s.Count):
            return
        base, readout = pairs.base.trace, pairs.base.readout
        borrowed = dict.fromkeys(self._place.steps, Borrowed(pairs.source.trace, pairs.paired))
        here = np.flatnonzero(pairs.paired >= 0)
        for count in nearby_windows(step.expr):
            values = base[step.name].copy()
            values[here] += pairs.source.trace.value(count, Points.at(pairs.paired[here]))
            values[here] -= base.value(count, Points.at(here))
            trace = base.override({**borrowed, step.name: values})
            answers = readout.answers_at(trace, pairs.cells)
            yield format_step(replace(step, expr=count)), answers

    def _held_elsewhere(self, score: float) -> str | None:
        """A swap at every position also moves what the step is made from, wherever that is."""
        name, place = self._name, self._place
        if not place.sites[0].is_read:
            part = place.trial.real.piecemeal(place.steps, place.sites)
            if part is None or part >= score - limits.MARGIN:
                return None
            return (
                f"It passes, but scores {part:.2f} when only half the positions are swapped: the "
                "sites hold it, or what it is made from, at other positions than its own."
            )
        if self._program.step(name).indices or not self._counts:
            return None
        design = self._writer.design((name,))
        runs = [{x: x.trace for x in design.cells}]
        (missed,) = misses(self._experiment.models[0], design, name, self._with_heads, runs)
        if missed <= 1 - limits.HOLDS_SOME:
            return None
        return (
            f"It passes, but a probe of these sites and their heads misses {min(missed, 1):.2f} of "
            "it: they read what it is made from."
        )

    @property
    def _with_heads(self) -> Sites:
        sites = self._place.sites
        return site_set([*sites, *(x.owner for x in sites if x.owner)])

    def _holders(self) -> Sites:
        sites = self._place.sites
        if len(sites) == 1 or sites[0].kind != "head" or self._experiment.ranked:
            return ()
        own = self._writer.directions((self._name,))[0]
        return tuple(site for site in sites if own.holds(site, 1 - limits.UNREAD))

    @property
    def _written_at(self) -> Sites:
        """What the heads make of their keys and values, if the group is of plain numbers."""
        place = self._place
        steps = map(self._program.step, place.steps)
        if place.sites[0].kind == "kv" and not any(x.indices or x.is_boolean for x in steps):
            return site_set(x.owner for x in place.sites if x.owner)
        return place.sites

    def _only_combined(self, finding: Finding) -> Finding | None:
        """A site that holds only a sum passes for its terms as a group, and for writing each."""
        place, sites = self._place, self._written_at
        if sites[0].is_read:
            return None
        unread = self._writer.encoder(place.steps, sites).unread
        own, best = unread[self._name], max(unread[""], 0)
        is_plain = not self._program.step(self._name).indices
        if is_plain and own > 1 - limits.HOLDS and best > 1 - limits.READABLE:
            # As when the site holds the `and` of two tests, which is no linear combination.
            reason = f"Its group passes at {place.where}, but a probe misses {own:.2f} of it."
            return _demoted(finding, Level.PARTIAL, reason)
        if own <= max(limits.UNREAD, limits.UNREAD_FACTOR * best) or best > 1 - limits.READABLE:
            return None
        reason = (
            f"Its group passes at {place.where}, which holds only a combination: a probe misses "
            f"{own:.2f} of this step, and {best:.2f} of that combination."
        )
        return _demoted(finding, Level.NOT_FOUND, reason)

    def _only_simpler(self, finding: Finding) -> Finding | None:
        """Without a term that cancels, the step has nearly the same swaps. Probes must choose."""
        name, place = self._name, self._place
        if self._program.step(name).indices or not (
            others := self._writer.idle_terms.without(name)
        ):
            return None
        design = self._writer.design(place.steps)
        runs = [{x: x.trace for x in design.cells}]
        for run in others:
            values = design.matrix(name, design.fit, run[design.fit], design.cells[design.fit])
            if np.ptp(values) and not np.array_equal(values, design.values[design.fit][name]):
                runs.append(run)
        if len(runs) == 1:
            return None
        own, *simpler = misses(self._experiment.models[0], design, name, self._with_heads, runs)
        if own * limits.READ_BETTER <= min(simpler):
            return None
        reason = (
            f"It passes at {place.where}, but has a term that cancels: a probe "
            f"misses {own:.3f} of this step, and {min(simpler):.3f} of the simpler one."
        )
        if own >= limits.READ_BETTER * min(simpler):
            return _demoted(finding, Level.NOT_FOUND, reason)
        return (
            _demoted(finding, Level.CONFOUNDED, reason) if finding.level > Level.PARTIAL else None
        )

    def _beyond_answer(self, finding: Finding) -> Finding:
        """Any site that holds the answer passes for these steps, so interchange is not enough."""
        name, writer, place = self._name, self._writer, self._place
        steps, sites, where = place.steps, place.sites, place.where
        design = writer.design(steps)
        if not design.says_more_than_answer(name):
            # The rest of its group may say more, and show that the group is not there.
            telling = any(map(design.says_more_than_answer, steps))
            if not telling or writer.encoder(steps, sites).beyond_answer >= limits.HOLDS_SOME:
                return self._only_answer(finding)
        encoder = writer.encoder(steps, sites)
        explained, readable = encoder.beyond_answer, encoder.readable[name]
        figures = (
            f"beyond the answer, the encoder explains {max(explained, 0):.2f} of {where} and a "
            f"probe reads {readable:.2f} of the step"
        )
        if place.within or (sites[0].kind == "mlp" and self._counts):
            # The rest of the site was left alone, or the heads that feed it have passed this test.
            explained = 1.0
        if min(explained, readable) < limits.HOLDS_SOME:
            reason = f"The answer passes through {where}, but the step is not there: {figures}."
            return _demoted(finding, Level.NOT_FOUND, reason)
        if explained < limits.HOLDS or readable < limits.READABLE:
            reason = f"The answer passes through {where}, and only some of the step: {figures}."
            return _demoted(finding, Level.PARTIAL, reason)
        finding = _noted(finding, f"It is more than the answer: {figures}.")
        if len(steps) == 1 or finding.level == Level.PARTIAL:
            return finding
        written = writer.write(name, steps, sites)
        if written is None:
            reason = f"Its group passes at {where}, but too few pairs test this step alone."
            return _demoted(finding, Level.CONFOUNDED, reason)
        if grade(written) < Level.IMPLEMENTED:
            reason = f"The group passes, but writing this step alone scores {written.strict:.2f}."
            return _demoted(finding, Level.PARTIAL, reason)
        return _noted(finding, f"Writing it alone scores {written.score:.2f}.")

    def _only_answer(self, finding: Finding) -> Finding:
        """The step says no more than the answer does."""
        place = self._place
        if len(place.steps) > 1:
            reason = (
                f"On these inputs it cannot be told from the answer, which {place.where} holds."
            )
            return _demoted(finding, Level.CONFOUNDED, reason)
        counted_by_head = place.first[0].owner or not self._counts
        if hypotheses.is_elementary(self._program, self._name, self._idle) and counted_by_head:
            return finding
        remark = "It is the answer itself, so this does not show how it is found."
        return replace(_noted(finding, remark), is_evidence=False)

    def _own_part(self, finding: Finding) -> Finding:
        """A model that ignores the step follows the rest of its group, and scores 0 here."""
        pairs, steps = self._experiment.report.pairs, self._place.steps
        right = self._answers == pairs.counterfactual(steps).answers
        share = right[own_cases(pairs, self._name, steps)].mean()
        if share < limits.HOLDS:
            reason = (
                f"The rest of its group is found, but where it matters agreement is {share:.2f}."
            )
            return _demoted(finding, Level.NOT_FOUND, reason)
        finding = _noted(
            finding, f"Where this step makes the difference, agreement is {share:.2f}."
        )
        return finding if share >= limits.PASSES else replace(finding, level=Level.PARTIAL)


def _noted(finding: Finding, remark: str) -> Finding:
    return replace(finding, reason=f"{finding.reason} {remark}")


def _demoted(finding: Finding, level: Level, reason: str) -> Finding:
    return replace(finding, level=level, reason=reason, is_evidence=level >= Level.PARTIAL)
