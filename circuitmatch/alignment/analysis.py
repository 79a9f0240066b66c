"""One analysis: plan on the selection split, test once on the test split, and decide."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from circuitmatch.alignment import near_miss, provenance, sentences, verdict
from circuitmatch.alignment.claims import Claim, read_hypothesis, to_record
from circuitmatch.alignment.completeness import completeness
from circuitmatch.alignment.diagnostics.scores import score_table
from circuitmatch.alignment.instead import with_accounts
from circuitmatch.alignment.search.placing import plan
from circuitmatch.alignment.shares import Share, shares
from circuitmatch.alignment.steps import step_records
from circuitmatch.alignment.validate.behaviour import behaviour
from circuitmatch.alignment.validate.faithfulness import faithfulness
from circuitmatch.alignment.validate.variables import sized_for, validate_variables
from circuitmatch.alignment.verdict import Level
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.data.names import readable
from circuitmatch.experiment.contests import Tally
from circuitmatch.experiment.hypothesis import Hypothesis, Location, Variable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.splits import Splits
from circuitmatch.progress import Progress, track
from circuitmatch.records.naming import expressions, in_words
from circuitmatch.records.report import Contest, Report
from circuitmatch.sites import Site
from circuitmatch.versions import versions


class StepTests:
    """It places the steps and tests each of them, on construction.

    With a `claim`, no other sites are tried. Without one, the search may `start` from the
    hypothesis of a neighbouring checkpoint.
    """

    _TESTS_THE_WHOLE = False

    def __init__(
        self,
        splits: Splits,
        progress: Progress,
        claim: Claim | None = None,
        start: Hypothesis | None = None,
    ) -> None:
        self.splits, self._progress, self._claim = splits, progress, claim
        model, sample = splits.bound.model, splits.selection.sample
        self.program = sample.program
        claimed = None if claim is None else read_hypothesis(claim, model, sample)
        self._is_saved = isinstance(claimed, Hypothesis)
        self.selection = splits.selection
        self.selection.scorer.record()
        self._plan = plan(self.selection, claimed, progress, start, self._TESTS_THE_WHOLE)
        self.hypothesis, self.rounds = self._plan.hypothesis, self._plan.rounds
        self.selection.release()
        # The model first meets the test split here, when the hypothesis is frozen.
        splits.test.scorer.record()
        self.test = test = Experiment(splits.test)
        test.split.source_kinds.update(self.selection.source_kinds)
        self.behaviour = behaviour(splits.test)
        self._tally, near_misses = self._near_miss()
        self.findings, self._edits = validate_variables(test, self._plan, near_misses, progress)

    def _near_miss(self) -> tuple[Tally | None, list[Contest]]:
        """Record a near miss. Return its tally on real inputs, and its contest on edited ones.

        It is no part of the hypothesis, and may show in a single input. So if the selection split
        proposes none the test split may, and it is always judged on the split that did not.
        """
        selection, test = self.splits.selection, self.splits.test
        for proposing, judging in ((selection, test), (test, selection)):
            if proposal := near_miss.propose(self.splits.bound.program, proposing):
                self.behaviour.near_miss, tally = near_miss.measure(proposal, judging)
                if tally.winner is not None:
                    return tally, []
                return tally, [near_miss.on_edited_inputs(proposal.variant, judging, tally)]
        return None, []


class Analysis(StepTests):
    """It also tests the hypothesis as a whole, and decides."""

    _TESTS_THE_WHOLE = True

    def __init__(
        self,
        splits: Splits,
        progress: Progress,
        claim: Claim | None = None,
        start: Hypothesis | None = None,
    ) -> None:
        super().__init__(splits, progress, claim, start)
        test = self.test
        self.credited = [*dict.fromkeys(x.credited for x in self.findings.values() if x.credited)]
        self._faithfulness, self.others = None, None
        if self.credited:
            sized = sized_for(test, self._plan, self.credited)
            self._faithfulness = faithfulness(sized, self.credited)
        if self.credited or verdict.only_token(self.findings):
            # A step that is too rare to test keeps the heads that it was given.
            rare = (x.place for x in self.findings.values() if x.place and x.outcome == "rare")
            self.others = completeness(test, [*self.credited, *dict.fromkeys(rare)])
        if not (decided := verdict.decide_on_answers(splits.test, self.behaviour, self._tally)):
            self.findings = with_accounts(splits, self.findings)
            decided = verdict.decide(self.findings, self._edits, self._faithfulness, self.others)
        self.verdict, self._row = decided

    def report(self) -> Report:
        """Return the verdict with all its scores. The diagnostics are added to it afterwards."""
        splits, findings, model = self.splits, self.findings, self.splits.bound.model
        written, sample = splits.bound.program, splits.selection.sample
        inputs = splits.record
        inputs.sha256 = provenance.inputs_hash(sample.batch + splits.test.sample.batch)
        inputs.offset_agreement = self.test.split.offset_agreement
        scores = score_table(self.test, findings, self._progress)
        steps, parts = step_records(written, self.test.sample, findings, scores, self.shares)
        # The contests of a step that has nothing to find bear on no verdict.
        judged = (x for x in findings.values() if x.level != Level.IDLE)
        contests = [*self._edits, *(x for finding in judged for x in finding.contests)]
        report = Report(
            verdict=self.verdict,
            summary="",
            alignment=verdict.alignment(findings),
            notes=[readable(x) for x in (*model.notes, *splits.notes, *self._limits())],
            behaviour=self.behaviour,
            faithfulness=self._faithfulness,
            steps=steps,
            parts=parts,
            other_heads=self.others,
            contests=list({id(x): x for x in contests}.values()),
            hypothesis=to_record(self.hypothesis, sample.batch.vocab),
            method=sentences.METHOD,
            scores=scores,
            model=provenance.model_record(model),
            program=provenance.program_record(written, sample.readout.mode),
            inputs=inputs,
            settings=asdict(splits.settings),
            versions=versions(),
        )
        terms = [name for name, x in findings.items() if x.outcome == "term"]
        summary = sentences.summary(report, self._row, model.has_guesses, terms)
        report.summary = in_words(summary, expressions(parts))
        if Path(written.name).is_file() and isinstance(self._claim, str | Path | None):
            arguments = [written.name]
            if self._claim:
                arguments += ["--hypothesis", str(self._claim)]
            report.command = provenance.command(
                "analyze", model, arguments, splits, report.settings
            )
        return report

    @cached_property
    def shares(self) -> dict[Variable, dict[Site, Share]]:
        """The shares of each credited variable's sites, on the test split."""
        found, learned = {}, dict[Location, dict[Site, Share]]()
        for variable in track(self.credited, "Sharing steps among heads", self._progress):
            experiment = self.test if self.test.can_test(variable) else self.test.larger
            # Steps have the same learned directions only if setting one is setting the other.
            found[variable] = learned.get(variable.location) or shares(experiment, variable)
            if variable.location.directions:
                learned[variable.location] = found[variable]
        return found

    def _limits(self) -> list[str]:
        bound, sample, found = self.splits.bound, self.splits.test.sample, []
        if bound.whole and bound.model.columns is not None:
            whole, part = bound.whole
            share = None
            if sample.readout.mode == "token":
                read = replace(sample.readout, width=whole.n_logits)
                batch = replace(sample.batch, vocab=part)
                given = read.answers(*whole.outputs(read, batch, sample.answers != UNDEFINED))
                share = float(np.mean(given == part.id_array[sample.wanted]))
            found.append(sentences.read_among(len(part), whole.n_logits, share))
        if self._is_saved:
            found.append(sentences.SAVED)
        return found
