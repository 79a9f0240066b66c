"""The whole analysis: bind, split, search, validate once, decide, and then the diagnostics."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from circuitmatch.alignment import diagnostics, verdict
from circuitmatch.alignment.binding import bind
from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.inputs import Inputs, prepare
from circuitmatch.alignment.search import search
from circuitmatch.alignment.settings import AGREES, Settings
from circuitmatch.alignment.steps import step_records
from circuitmatch.alignment.validate.behaviour import behaviour, where_right
from circuitmatch.alignment.validate.completeness import completeness
from circuitmatch.alignment.validate.faithfulness import faithfulness
from circuitmatch.alignment.validate.specificity import near_miss
from circuitmatch.alignment.validate.variables import validate_variables
from circuitmatch.alignment.variables import separated
from circuitmatch.causal import Hypothesis
from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.inputs import Sequences
from circuitmatch.models import Model
from circuitmatch.progress import Progress
from circuitmatch.report import provenance, sentences
from circuitmatch.report.hypotheses import Claim, read_hypothesis, to_record
from circuitmatch.report.records import Report
from circuitmatch.tasks import Task
from circuitmatch.versions import versions


class Analysis:
    """Searches and validates on construction; `report()` adds the diagnostics.

    With `like`, the sequences and their split are those of another analysis. With `hypothesis`,
    its sites are tested and no others.
    """

    def __init__(
        self,
        model: Model,
        program: Program,
        task: str | Task | None,
        sequences: Sequences | None,
        settings: Settings,
        progress: Progress,
        like: Inputs | None = None,
        hypothesis: Claim | None = None,
    ) -> None:
        self.bound = bind(model, program, task, sequences, settings)
        model, settings = self.bound.model, settings.sized(model.is_large)
        self.settings, self._progress, self._claim = settings, progress, hypothesis
        name = str(sequences) if isinstance(sequences, str | Path) else ""
        self.inputs = inputs = prepare(self.bound, name, settings, like)
        self.program = inputs.select.program
        given = None if hypothesis is None else read_hypothesis(hypothesis, model, inputs.select)
        self.models = model, model.shuffled(settings.seed)
        is_whole, self._is_saved = inputs.record.split == "none", isinstance(given, Hypothesis)

        def experiments(sample: Sample, name: str) -> list[Experiment]:
            """On all the sequences, and then on those that the mechanism is tested on."""
            every = Experiment(self.models, sample, settings, name, is_whole)
            right = where_right(sample, every.answers) if model.is_large else sample
            is_same = right is sample
            return [
                every,
                every if is_same else Experiment(self.models, right, settings, name, is_whole),
            ]

        selecting, self.selection = experiments(inputs.select, "selection")
        if isinstance(given, Hypothesis):
            self.hypothesis = separated(given, inputs.select)
        else:
            self.hypothesis = search(self.selection, given, progress)
        # The test split is first touched here, when the hypothesis is frozen.
        testing, test = experiments(inputs.report, "test")
        self.test, self.experiments = test, [self.selection, test]
        self.behaviour = behaviour(*self.models, testing.sample, settings.seed)
        self.behaviour.near_miss = near_miss(inputs.written, [selecting, testing][is_whole:])
        self.behaviour.tested_on = None if test is testing else len(test.sample.batch)
        self.findings, self._edits = validate_variables(test, self.hypothesis, progress)
        self.credited = credited = [*{y: 0 for x in self.findings.values() if (y := x.credited)}]
        self._faithfulness = faithfulness(test, credited) if credited else None
        is_asked = credited or verdict.only_token(self.findings)
        self.others = completeness(test, credited) if is_asked else None
        tests = self.findings, self._edits, self._faithfulness, self.others
        self.verdict, self._row = verdict.decide(self.behaviour, *tests)

    def report(self) -> Report:
        inputs, settings, findings = self.inputs, self.settings, self.findings
        model, joint, others = self.models[0], self._faithfulness, self.others
        sha256 = provenance.inputs_hash(inputs.select.batch + inputs.report.batch)
        measured = {"offset_agreement": self.test.offset_agreement, "sha256": sha256}
        scores = diagnostics.score_table(self.test, findings, self._progress)
        steps, parts = step_records(inputs.written, self.test.sample, findings, scores)
        contests = [*self._edits, *(x for finding in findings.values() for x in finding.contests)]
        report = Report(
            verdict=self.verdict,
            summary="",
            alignment=verdict.alignment(findings),
            notes=[*model.notes, *inputs.notes, *self._limits()],
            behaviour=self.behaviour,
            faithfulness=joint,
            steps=steps,
            parts=parts,
            other_heads=others,
            contests=list({id(x): x for x in contests}.values()),
            hypothesis=to_record(self.hypothesis, inputs.select.batch.vocab),
            scores=scores,
            model=provenance.model_record(model),
            program=provenance.program_record(inputs.written, inputs.select.readout.mode),
            inputs=inputs.record.model_copy(update=measured),
            settings=asdict(settings),
            versions=versions(),
        )
        report.summary = sentences.summary(report, self._row)
        if Path(inputs.written.name).is_file() and isinstance(self._claim, str | Path | None):
            own = [inputs.written.name, *["--hypothesis", str(self._claim)] * bool(self._claim)]
            report.command = provenance.command(
                "analyze", model, own, inputs.record, report.settings
            )
        if not settings.brief:
            tested = [x.place for x in findings.values() if x.place and x.score]
            selection, test = (x.usual(lambda y: map(y.data, tested)) for x in self.experiments)
            diagnostics.add(report, selection, test, inputs, findings, self._progress)
        report.notes += sentences.notes(report, AGREES)
        return report

    def _limits(self) -> list[str]:
        model, sample, found = self.models[0], self.inputs.report, []
        if self.bound.whole and model.columns is not None:
            whole, part = self.bound.whole
            share = None
            if sample.readout.mode == "token":
                read = replace(sample.readout, width=whole.n_logits)
                batch = replace(sample.batch, vocab=part)
                given = read.answers(*whole.outputs(read, batch, sample.answers != UNDEFINED))
                share = float(np.mean(given == part.id_array[sample.answers[sample.answered]]))
            found.append(sentences.read_among(len(part), whole.n_logits, share))
        found += [sentences.SCREENED] * (model.is_large and self._claim is None)
        return found + [sentences.SAVED] * self._is_saved
