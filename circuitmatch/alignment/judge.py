"""Placing every step of a program, and the heads that are left over."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from circuitmatch.alignment import hypotheses
from circuitmatch.alignment.evidence import Evidence, own_cases
from circuitmatch.alignment.experiment import Experiment, is_constant
from circuitmatch.alignment.findings import Finding, Level, grade
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.placing import Placer
from circuitmatch.alignment.records import SubspaceRecord
from circuitmatch.alignment.settings import MARGIN, PASSES, PASSES_LOW, TIE
from circuitmatch.alignment.writing import Writer
from circuitmatch.crasp import syntax as s
from circuitmatch.probes.sample import Sample
from circuitmatch.progress import Progress, track
from circuitmatch.sites import Site, Sites, site_set

_SEARCHES = 3


class Judge:
    def __init__(self, sample: Sample, experiments: Sequence[Experiment]) -> None:
        self._sample, self._program = sample, sample.program
        self.writers = {experiment: Writer(experiment) for experiment in experiments}
        self.findings: dict[str, Finding] = {}

    def place_all(self, progress: Progress) -> None:
        """In the program's order; but what the token alone gives is everywhere, so it goes last."""
        program = self._program
        names = [step.name for step in program.steps]
        order = sorted(names, key=lambda name: hypotheses.restates_token(program, name))
        for name in track(order, "Placing steps", progress):
            self.findings[name] = self._place(name)
            self._check_sharing(name)
        self.findings = {name: self.findings[name] for name in names}

    def absorb(self, heads: Sequence[Site]) -> None:
        """Add each head to a count that it helps with, if that raises the count's score."""
        for name, finding in self.findings.items():
            place = finding.credited
            if not place or place.sites[0].kind != "head":
                continue
            if not self._program.step(name).expr.has(s.Count):
                continue
            select, sites = place.experiment.select, place.sites
            for head in heads if not place.within else ():
                more = site_set([*sites, head])
                if select.strict(place.steps, more) > select.strict(place.steps, sites):
                    sites = more
            if sites != place.sites:
                wider = replace(place, sites=sites, first=sites)
                found = Evidence(self.writers[place.experiment], name, wider, self._idle).weigh()
                self.findings[name] = found if found.level >= finding.level else finding

    def consider_subspace(self, name: str, record: SubspaceRecord) -> None:
        """A learned subspace that passes makes a missing step partial, and no more."""
        finding = self.findings[name]
        assert finding.place
        if grade(record) < Level.IMPLEMENTED or record.strict < record.placebo + MARGIN:
            return
        sites = site_set(map(Site.parse, record.sites))
        place = replace(finding.place, steps=(name,), sites=sites, first=sites)
        reason = (
            f"{finding.reason} A learned subspace of {place.where}, of rank {record.rank}, scores "
            f"{record.score:.2f} (placebo {record.placebo:.2f}, untrained {record.control:.2f})"
        )
        if record.is_answer:
            finding = replace(finding, reason=f"{reason}, as one that held the answer would.")
        elif Evidence(self.writers[place.experiment], name, place, self._idle).comes_free():
            finding = replace(finding, reason=f"{reason}, but token and place alone give the step.")
        elif finding.level == Level.NOT_FOUND:
            finding = Finding(Level.PARTIAL, f"{reason}.", place, record, True, learned=True)
        else:
            finding = replace(finding, reason=f"{reason}.")
        self.findings[name] = finding

    @property
    def credited_heads(self) -> set[Site]:
        """With the later heads that hand a step on, which are part of its mechanism."""
        sites: list[Site] = []
        for finding in self.findings.values():
            if place := finding.credited:
                relays = (x for x in later_carriers(finding) if x.kind == "head")
                sites += [*place.sites, *place.first, *relays]
        return {site.owner for site in sites if site.owner}

    @property
    def _idle(self) -> list[str]:
        return [name for name, x in self.findings.items() if x.level == Level.IDLE]

    def _place(self, name: str, avoid: Sites = ()) -> Finding:
        best, explained = None, False
        for found in self._attempts(name, avoid):
            if best is None or found.level > best.level:
                best = found
            elif found.level == best.level == Level.NOT_FOUND and found.passes and not explained:
                # Why a group that passes is not credited says more than that the step fails alone.
                best = replace(best, reason=f"{best.reason} {found.reason}")
            explained |= found.passes
            if best.level == Level.IMPLEMENTED:
                break
        best = best or self._untestable(name)
        is_screened = next(iter(self.writers)).models[0].is_large
        if is_screened and best.level == Level.NOT_FOUND and not explained:
            reason = "It is not at the heads that a gradient picks out, and no others were patched."
            best = replace(best, level=Level.UNTESTED, reason=reason)
        if hypotheses.restates_token(self._program, name):
            # Any model has the current token, so having it shows nothing about a deeper program.
            alone = not any(map(hypotheses.gathers, self._program.steps))
            best = replace(best, is_evidence=best.is_evidence and alone)
            if best.level < Level.IMPLEMENTED and not alone:
                reason = "It restates the current token, and no site holds it apart from that."
                best = Finding(Level.IDLE, reason)
        return best

    def _check_sharing(self, name: str) -> None:
        for other, finding in self.findings.items():
            if other != name and (score := self._clash(self.findings[name], finding)) is not None:
                self._separate(other, name, score)
                return

    def _clash(self, one: Finding, other: Finding) -> float | None:
        """The score of two implemented steps swapped together, if that should pass and does not.

        Sites that hold two steps move both at once. And two counts that sum to the place each
        pass at any head with half of their difference, which only swapping both can expose.
        """
        a, b = one.place, other.place
        if not a or not b or min(one.level, other.level) < Level.IMPLEMENTED:
            return None
        if a.experiment is not b.experiment:
            return None
        shared = a.sites == b.sites and not (a.within or b.within)
        before = frozenset().union(*(self._program.ancestors[x] for x in (*a.steps, *b.steps)))
        unrelated = before.isdisjoint((*a.steps, *b.steps)) and not (a.within and b.within)
        if not shared and not (unrelated and a.experiment.same_effect(a.steps, b.steps)):
            return None
        both, trial = (
            tuple(x.name for x in self._program.steps if x.name in (*a.steps, *b.steps)),
            a.experiment.report,
        )
        if not trial.pairs.enough(trial.pairs.counterfactual(both).changed):
            return None
        score = trial.real.strict(both, site_set((*a.sites, *b.sites)))
        # Sites that each held their step would make no more errors together than apart.
        apart = sum(x.score.strict for x in (one, other) if x.score) - 1 - TIE
        return score if score < (PASSES_LOW if shared else max(PASSES, apart)) else None

    def _separate(self, one: str, other: str, together: float) -> None:
        """Move whichever step is then read better; if neither can move, both are partial."""
        place = self.findings[other].place
        assert place

        def fit(name: str, finding: Finding) -> float:
            assert finding.place
            own = self.writers[finding.place.experiment].directions((name,))[0]
            return 0.0 if finding.place.sites[0].is_read else own.at(finding.place.sites).fit

        moved = {name: self._place(name, avoid=place.sites) for name in (other, one)}
        able = [
            name
            for name, stays in ((other, one), (one, other))
            if moved[name].level == Level.IMPLEMENTED
            and self._clash(moved[name], self.findings[stays]) is None
        ]
        if able:
            name = max(able, key=lambda x: round(fit(x, moved[x]) - fit(x, self.findings[x]), 2))
            self.findings[name] = moved[name]
            return
        reason = (
            f"{one} and {other} each pass alone, but together they score "
            f"{together:.2f}: the sites hold a share of what the two determine."
        )
        for name in moved:
            self.findings[name] = replace(self.findings[name], level=Level.PARTIAL, reason=reason)

    def _attempts(self, name: str, avoid: Sites) -> Iterator[Finding]:
        """The step alone, then in groups, and then alone again if a whole site fell short."""
        for experiment, writer in self.writers.items():
            tests = [(x, True) for x in experiment.testable if self._tests(experiment, name, x)]
            for steps, whole in [*tests, *[((name,), False)] * ((name,) in experiment.testable)]:
                yield from self._searches(writer, name, steps, whole, avoid)

    def _searches(
        self, writer: Writer, name: str, steps: Steps, whole: bool, avoid: Sites
    ) -> Iterator[Finding]:
        """Sites that turn out to hold only what the step is made from are passed over."""
        skipped: list[Site] = []
        for _ in range(_SEARCHES):
            places = Placer(writer, steps, self.findings, avoid, skipped).options(whole)
            if whole and not places and not skipped:
                reason = "The model has no site for it between the steps before and after it."
                yield Finding(Level.NOT_FOUND, reason)
            before = len(skipped)
            for place in places:
                yield (found := Evidence(writer, name, place, self._idle).weigh())
                skipped += place.first if found.is_misplaced else ()
            if len(skipped) == before:
                return

    @staticmethod
    def _tests(experiment: Experiment, name: str, steps: Steps) -> bool:
        pairs = experiment.chosen[1]
        return name in steps and (len(steps) == 1 or pairs.enough(own_cases(pairs, name, steps)))

    def _untestable(self, name: str) -> Finding:
        sample, experiments = self._sample, list(self.writers)
        if name not in hypotheses.reaching_output(self._program, sample.readout):
            return Finding(Level.IDLE, "No output depends on it.")
        if any(name in x.steps and x.affects_output((name,)) for x in experiments):
            return Finding(
                Level.UNTESTED,
                "Swapping it gives a new, defined output too seldom to score; give more inputs, "
                "or more varied ones.",
            )
        if is_constant(sample, name):
            value = sample.trace.at(name, sample.points(name).cells)[0].item()
            shown = str(value).lower()
            return Finding(Level.IDLE, f"It is constant on these inputs: always {shown}.")
        if any(name in x.steps for x in experiments) or self._program.step(name).indices:
            return Finding(Level.IDLE, "Swapping it never changes the output on these inputs.")
        return Finding(Level.UNTESTED, "No pair of these inputs differs in it where it is scored.")


def carriers(finding: Finding) -> Sites:
    """Other single sites that pass. The embedding is the whole input, so it always would."""
    place = finding.place
    if place is None:
        return ()
    trial, own = place.experiment.report, place.sites if finding.credited else ()
    return tuple(
        site
        for site in place.experiment.swept
        if site.kind != "embed"
        and site not in own
        and trial.real.passes(place.steps, (site,))
        and grade(trial.record(place.steps, (site,))) == Level.IMPLEMENTED
    )


def later_carriers(finding: Finding) -> list[Site]:
    assert finding.place
    return [site for site in carriers(finding) if site.depth > finding.place.first[-1].depth]
