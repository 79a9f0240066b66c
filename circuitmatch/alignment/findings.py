"""From scores to a finding about each step. `docs/method.md` gives the reasons for each rule."""

from dataclasses import dataclass, replace
from enum import IntEnum

from circuitmatch.alignment import hypotheses
from circuitmatch.alignment import settings as limits
from circuitmatch.alignment.experiment import Experiment, is_constant
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.records import ScoreRecord
from circuitmatch.alignment.search import find_sites
from circuitmatch.alignment.statistics import wilson
from circuitmatch.alignment.writing import Writer
from circuitmatch.crasp import syntax as s
from circuitmatch.probes.sample import Sample
from circuitmatch.sites import Sites, names


class Level(IntEnum):
    """When a step is tested alone and in groups, the highest finding stands."""

    IDLE = 0
    """It plays no part on these inputs, so there is nothing to find."""
    UNTESTED = 1
    """It plays a part, but there were too few cases."""
    NOT_FOUND = 2
    CONFOUNDED = 3
    """A site passes, but would also pass without holding it."""
    PARTIAL = 4
    IMPLEMENTED = 5


@dataclass(frozen=True)
class Finding:
    level: Level
    reason: str
    experiment: Experiment | None = None
    steps: Steps = ()
    sites: Sites = ()
    score: ScoreRecord | None = None
    is_evidence: bool = False


def grade(score: ScoreRecord) -> Level:
    """How well one intervention went, before asking what that shows."""
    floor = max(score.chance, score.control) + limits.MARGIN
    low = score.interval[0]
    if score.distinct is not None:
        low = min(low, wilson(round(score.distinct * score.n_distinct), score.n_distinct)[0])
    if score.strict >= limits.PASSES:
        return Level.IMPLEMENTED if low >= max(limits.PASSES_LOW, floor) else Level.UNTESTED
    # A head can hold a count of the past, and leave the current token to the residual stream.
    if low >= floor or (score.same_token or 0) >= max(limits.PASSES, floor):
        return Level.PARTIAL
    too_wide = min(score.interval[1], score.distinct or 1) >= limits.PASSES
    return Level.UNTESTED if too_wide and score.distinct != 0 else Level.NOT_FOUND


class Judge:
    """Places the steps in the program's order, each no earlier than those it depends on."""

    def __init__(self, sample: Sample, writers: dict[Experiment, Writer]) -> None:
        self._sample, self._program = sample, sample.program
        self._experiments, self._writers = list(writers), writers
        self.findings: dict[str, Finding] = {}

    def place(self, name: str) -> None:
        found: list[Finding] = []
        for experiment in self._experiments:
            for steps in experiment.testable:
                if name in steps and not any(x.level == Level.IMPLEMENTED for x in found):
                    found += self._test(experiment, name, steps)
        best = max(found, key=lambda x: x.level, default=None) or self._untestable(name)
        if hypotheses.restates_token(self._program, name):
            # Any model has the current token, so having it shows nothing about a deeper program.
            alone = not any(map(hypotheses.gathers, self._program.steps))
            best = replace(best, is_evidence=best.is_evidence and alone)
            if best.level < Level.IMPLEMENTED and not alone:
                reason = "It restates the current token, and no site holds it apart from that."
                best = Finding(Level.IDLE, reason)
        self.findings[name] = best

    def _untestable(self, name: str) -> Finding:
        sample = self._sample
        if name not in hypotheses.reaching_output(self._program, sample.readout):
            return Finding(Level.IDLE, "No output depends on it.")
        if any(name in x.steps and x.affects_output((name,)) for x in self._experiments):
            return Finding(
                Level.UNTESTED,
                "Swapping it gives a new, defined output too seldom to score; give more inputs, "
                "or more varied ones.",
            )
        if is_constant(sample, name):
            value = sample.trace.at(name, sample.points(name).cells)[0].item()
            shown = str(value).lower()
            return Finding(Level.IDLE, f"It is constant on these inputs: always {shown}.")
        if any(name in x.steps for x in self._experiments) or self._program.step(name).indices:
            return Finding(Level.IDLE, "Swapping it never changes the output on these inputs.")
        return Finding(Level.UNTESTED, "No pair of these inputs differs in it where it is scored.")

    def _test(self, experiment: Experiment, name: str, steps: Steps) -> list[Finding]:
        """No finding, if the step makes no difference to the group."""
        if len(steps) > 1 and not self._matters(experiment, name, steps):
            return []
        allowed = self._allowed(experiment, steps)
        sites = find_sites(experiment.select, steps, allowed)
        if not sites:
            reason = "The model has no site for it between the steps before it and those after."
            return [Finding(Level.NOT_FOUND, reason)]
        finding = self._at(experiment, name, steps, sites)
        if finding.level == Level.IMPLEMENTED and not finding.is_evidence:
            # The site of its inputs passes for it too; prefer one that has gone on to compute it.
            taken = [x.sites for x in self._placed(steps) if x.is_evidence]
            if sites in taken:
                later = tuple(site for site in allowed if site.depth > sites[-1].depth)
                if further := find_sites(experiment.select, steps, later):
                    passes = experiment.select.strict(steps, further) >= limits.PASSES
                    finding = self._at(experiment, name, steps, further) if passes else finding
        return [finding]

    def _at(self, experiment: Experiment, name: str, steps: Steps, sites: Sites) -> Finding:
        score = experiment.report.record(steps, sites)
        level = grade(score)
        reason = _REASONS[level]
        if level == Level.PARTIAL and (score.same_token or 0) >= limits.PASSES:
            reason += f" It scores {score.same_token:.2f} where the current token is the same."
        finding = Finding(level, reason, experiment, steps, sites, score, level >= Level.PARTIAL)
        if level < Level.PARTIAL:
            return finding
        if self._comes_free(experiment, name):
            reason = (
                f"On these inputs the current token and its place give it, so {_listed(sites)} "
                "may pass by holding those."
            )
            return replace(finding, level=Level.CONFOUNDED, reason=reason, is_evidence=False)
        if experiment.decides_answer(steps):
            return self._beyond_answer(experiment, name, finding)
        return self._own_part(experiment, name, finding) if len(steps) > 1 else finding

    def _beyond_answer(self, experiment: Experiment, name: str, finding: Finding) -> Finding:
        """Any site that holds the answer passes for these steps, so interchange is not enough."""
        steps, sites, where = finding.steps, finding.sites, _listed(finding.sites)
        writer = self._writers[experiment]
        design = writer.design(steps)
        if not design.says_more_than_answer(name):
            # The rest of its group may say more, and show that the group is not there.
            telling = any(map(design.says_more_than_answer, steps))
            if not telling or writer.encoder(steps, sites).beyond_answer >= limits.HOLDS_SOME:
                return self._only_answer(name, finding)
        encoder = writer.encoder(steps, sites)
        explained, readable = encoder.beyond_answer, encoder.readable[name]
        figures = (
            f"beyond the answer, the encoder explains {max(explained, 0):.2f} of {where} and a "
            f"probe reads {readable:.2f} of the step"
        )
        if min(explained, readable) < limits.HOLDS_SOME:
            reason = f"The answer passes through {where}, but the step is not there: {figures}."
            return replace(finding, level=Level.NOT_FOUND, reason=reason, is_evidence=False)
        if explained < limits.HOLDS or readable < limits.READABLE:
            reason = f"The answer passes through {where}, and only some of the step: {figures}."
            return replace(finding, level=Level.PARTIAL, reason=reason)
        finding = replace(
            finding, reason=f"{finding.reason} It is more than the answer: {figures}."
        )
        if len(steps) == 1 or finding.level == Level.PARTIAL:
            return finding
        written = writer.write(name, steps, sites)
        if written is None:
            reason = f"Its group passes at {where}, but too few pairs test this step alone."
            return replace(finding, level=Level.CONFOUNDED, reason=reason, is_evidence=False)
        if grade(written) < Level.IMPLEMENTED:
            reason = f"The group passes, but writing this step alone scores {written.strict:.2f}."
            return replace(finding, level=Level.PARTIAL, reason=reason)
        return replace(
            finding, reason=f"{finding.reason} Writing it alone scores {written.score:.2f}."
        )

    def _comes_free(self, experiment: Experiment, name: str) -> bool:
        """Whether a model could have a step that should take work from its embeddings alone."""
        if hypotheses.restates_token(self._program, name):
            return False
        # Under offsets a position embedding does not give the place.
        and_place = self._counts(name) and not experiment.pairing.n_ctx
        design = self._writers[experiment].design((name,))
        return design.follows_from_token(name, and_place, limits.MIN_CASES)

    def _counts(self, name: str) -> bool:
        """Whether it rests on a count that plays a part on these inputs."""
        return any(
            x.expr.has(s.Count) for x in self._program.lineage(name) if x.name not in self._idle
        )

    @property
    def _idle(self) -> list[str]:
        return [name for name, x in self.findings.items() if x.level == Level.IDLE]

    def _only_answer(self, name: str, finding: Finding) -> Finding:
        """The step says no more than the answer does."""
        program, where = self._program, _listed(finding.sites)
        if len(finding.steps) > 1:
            reason = f"On these inputs it cannot be told from the answer, which {where} holds."
            return replace(finding, level=Level.CONFOUNDED, reason=reason, is_evidence=False)
        counted_by_head = finding.sites[0].owner or not self._counts(name)
        if hypotheses.is_elementary(program, name, self._idle) and counted_by_head:
            return finding
        reason = f"{finding.reason} It is the answer itself, so this does not show how it is found."
        return replace(finding, reason=reason, is_evidence=False)

    def _own_part(self, experiment: Experiment, name: str, finding: Finding) -> Finding:
        """A member of a group earns credit where swapping it too changes the group's effect."""
        pairs, sites = experiment.report.pairs, finding.sites
        whole = pairs.counterfactual(finding.steps)
        rest = pairs.counterfactual(tuple(x for x in finding.steps if x != name))
        cases = (whole.changed | whole.unchanged) & (whole.answers != rest.answers)
        right = experiment.report.real.outcome(sites).answers == whole.answers
        share = right[cases].mean()
        reason = f"{finding.reason} Where this step makes the difference, agreement is {share:.2f}."
        # A model that ignores the step follows the rest of the group instead, and scores 0 here.
        level = Level.IMPLEMENTED if share >= limits.PASSES else Level.PARTIAL
        if share < limits.HOLDS:
            reason = (
                f"The rest of its group is found, but where it matters agreement is {share:.2f}."
            )
            return replace(finding, level=Level.NOT_FOUND, reason=reason, is_evidence=False)
        return replace(finding, level=min(level, finding.level), reason=reason)

    @staticmethod
    def _matters(experiment: Experiment, name: str, steps: Steps) -> bool:
        pairs = experiment.chosen[1]
        whole, rest = map(pairs.counterfactual, (steps, tuple(x for x in steps if x != name)))
        return pairs.enough((whole.changed | whole.unchanged) & (whole.answers != rest.answers))

    def _placed(self, steps: Steps) -> list[Finding]:
        """The implemented steps that these depend on."""
        before = self._ancestors(steps)
        return [x for n, x in self.findings.items() if n in before and x.level == Level.IMPLEMENTED]

    def _ancestors(self, steps: Steps) -> frozenset[str]:
        return frozenset().union(*(self._program.ancestors[x] for x in steps)).difference(steps)

    def _counts_found(self, experiment: Experiment, steps: Steps) -> bool:
        """An MLP with the answer says nothing of counts that were found in no head."""
        design = self._writers[experiment].design(steps)
        wanted = (
            Level.IMPLEMENTED if any(map(design.says_more_than_answer, steps)) else Level.PARTIAL
        )
        before = self._ancestors(steps)
        return all(
            x.level >= wanted or x.level == Level.IDLE
            for name, x in self.findings.items()
            if name in before and self._program.step(name).expr.has(s.Count)
        )

    def _allowed(self, experiment: Experiment, steps: Steps) -> Sites:
        """Only attention can count, and what a head reads is never the answer."""
        program, decides = self._program, experiment.decides_answer(steps)
        kinds = {"head"} if decides else {"head", "q", "k", "v", "kv"}
        counts = any(hypotheses.only_counts(program.step(x)) for x in steps)
        if not counts and (not decides or self._counts_found(experiment, steps)):
            kinds.add("mlp")
        if all(hypotheses.restates_token(program, x) for x in steps):
            kinds.add("embed")
        elif any(hypotheses.uses(program, x, s.Periodic) for x in steps):
            kinds.add("pos")
        earliest = max((x.sites[-1].depth for x in self._placed(steps)), default=(0, 0))
        sites = [x for x in experiment.swept if x.kind in kinds and x.depth >= earliest]
        if any(map(self._counts, steps)):
            # A first-layer query sees one token.
            sites = [x for x in sites if (x.kind, x.layer) != ("q", 0)]
        if hypotheses.counted(program, self._sample.readout).intersection(steps):
            # What is counted must be there before the last attention layer reads it.
            last = max(x.depth for x in experiment.swept if x.kind == "head")
            sites = [x for x in sites if x.depth < last]
        return tuple(sites)


_REASONS = {
    Level.IMPLEMENTED: "Swapping the sites does what swapping the step does.",
    Level.PARTIAL: "Swapping the sites follows the step well above chance, but not reliably.",
    Level.NOT_FOUND: "No site or set of sites that could compute it behaves like it.",
    Level.UNTESTED: "The score is too uncertain to judge; give more inputs or pairs.",
}


def _listed(sites: Sites) -> str:
    return " + ".join(names(sites))
