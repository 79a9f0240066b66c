"""The whole analysis, stage by stage, from a model and a program to a `Report`."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from circuitmatch.alignment import counterexamples, das, provenance, wiring
from circuitmatch.alignment.behaviour import behaviour, model_answers, other_heads
from circuitmatch.alignment.binding import bind
from circuitmatch.alignment.describe import by_length, describe, fold_parts, notes
from circuitmatch.alignment.experiment import plan
from circuitmatch.alignment.findings import Finding, Level
from circuitmatch.alignment.inputs import Inputs, for_probes, prepare
from circuitmatch.alignment.judge import Judge
from circuitmatch.alignment.near_misses import near_miss
from circuitmatch.alignment.patterns import compare_patterns
from circuitmatch.alignment.records import (
    AttentionRecord,
    Behaviour,
    OtherHeads,
    Report,
    SubspaceRecord,
)
from circuitmatch.alignment.settings import Settings
from circuitmatch.alignment.verdicts import alignment, decide
from circuitmatch.alignment.worked import worked
from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.rewrite import own_count
from circuitmatch.inputs import Sequences
from circuitmatch.models import Model
from circuitmatch.probes.layers import probe_all
from circuitmatch.progress import Progress, track
from circuitmatch.sites import Site, site_set
from circuitmatch.tasks import Task
from circuitmatch.versions import versions


class Analysis:
    """Making one places the steps. `report` adds the evidence that is shown beside them."""

    def __init__(
        self,
        model: Model,
        program: Program,
        task: str | Task | None,
        sequences: Sequences | None,
        settings: Settings,
        progress: Progress,
        like: Inputs | None = None,
    ) -> None:
        """With `like`, the sequences and their split are those of another analysis."""
        self._bound = bind(model, program, task, sequences, settings.add_bos)
        model, settings = self._bound.model, settings.sized(model.is_large)
        self.settings, self._progress = settings, progress
        name = str(sequences) if isinstance(sequences, str | Path) else ""
        self.inputs = inputs = prepare(self._bound, name, settings, like)
        self.program = inputs.select.program
        self.models = model, model.shuffled(settings.seed)
        progress("Comparing answers, choosing pairs", 0, 2)
        self.behaviour = self._behaviour()
        progress("Comparing answers, choosing pairs", 1, 2)
        self.experiments, self._tolerance = plan(self.models, inputs, settings)
        progress("Comparing answers, choosing pairs", 2, 2)
        for experiment in self.experiments:
            experiment.sweep(progress)
        self._judge = Judge(inputs.select, self.experiments)
        self._judge.place_all(progress)
        self._others = self._other_heads()

    @property
    def findings(self) -> dict[str, Finding]:
        return self._judge.findings

    def report(self) -> Report:
        inputs, settings, progress, model = (
            self.inputs,
            self.settings,
            self._progress,
            self.models[0],
        )
        writers, full = self._judge.writers, not settings.brief
        subspaces = self._subspaces() if full and not model.is_large else []
        described = [
            describe(step, self.findings[step.name], writers, full)
            for step in track(self.program.steps, "Writing steps", progress)
        ]
        steps, parts = fold_parts(inputs.written, described)
        verdict, summary = decide(self.behaviour, self.findings, self._others, steps + parts)
        places = [x.place for x in self.findings.values() if x.place]
        report = Report(
            verdict=verdict,
            summary=summary,
            alignment=alignment(self.findings),
            notes=[*model.notes, *inputs.notes, *self._limits()],
            behaviour=self.behaviour,
            steps=steps,
            parts=parts,
            other_heads=self._others,
            scores=[
                record
                for x in self.experiments
                for record in x.table([place.sites for place in places if place.experiment is x])
            ],
            writing=[record for x in writers.values() for record in x.writing],
            encoders=[record for x in writers.values() for record in x.encoders],
            subspaces=subspaces,
            model=provenance.model_record(model),
            program=provenance.program_record(inputs.written, inputs.select.readout.mode),
            inputs=inputs.record.model_copy(
                update={
                    "offset_agreement": self._tolerance,
                    "sha256": provenance.inputs_hash(inputs),
                }
            ),
            settings=asdict(settings),
            versions=versions(),
        )
        if Path(path := inputs.written.name).is_file():
            report.command = provenance.command("analyze", model, [path], inputs.record, settings)
        if full:
            self._add_context(report)
        report.notes += notes(report)
        return report

    def _add_context(self, report: Report) -> None:
        """Evidence that no verdict rests on."""
        inputs, settings, progress = self.inputs, self.settings, self._progress
        edges = track(wiring.edges(self.program, self.findings), "Tracing paths", progress)
        report.wiring = [wiring.trace_edge(*edge, self.findings) for edge in edges]
        report.attention = self._attention()
        report.worked = [x for name in self.findings if (x := worked(name, self.findings))]
        report.by_length = by_length(self.models[0], inputs, self.findings, settings, progress)
        fit, test = for_probes(inputs)
        model, sites = self.models[0], None
        if model.is_large:
            named = (site for x in self.experiments for site in x.swept if site.kind == "head")
            sites = site_set([*model.sites_of("embed", "post"), *named])
        report.probes = probe_all(
            *self.models, fit, test, inputs.longer, settings.seed, progress, sites
        )
        if model.is_large:
            return
        progress("Seeking counterexamples", 0, 1)
        report.counterexamples = counterexamples.search(
            self.models[0], inputs.report, 2 * settings.pairs, settings.rng("counterexamples")
        )
        progress("Seeking counterexamples", 1, 1)

    def _limits(self) -> list[str]:
        model, sample, found = self.models[0], self.inputs.report, []
        if self._bound.whole and model.columns is not None:
            whole, part = self._bound.whole
            note = (
                f"The model's output is read among {len(part):,} of its {whole.n_logits:,} tokens."
            )
            if sample.readout.mode == "token":
                read = replace(sample.readout, width=whole.n_logits)
                batch = replace(sample.batch, vocab=part)
                given = read.answers(*whole.outputs(read, batch, sample.answers != UNDEFINED))
                share = np.mean(given == part.id_array[sample.answers[sample.answered]])
                note += f" Read among all, agreement is {share:.1%}."
            found.append(note)
        if model.is_large:
            found.append(
                "The model is large, so its heads were ranked by a gradient, and only the leading "
                "ones and sets of them were patched. MLPs and subspaces were not searched."
            )
        return found

    def _behaviour(self) -> Behaviour:
        model, inputs = self.models[0], self.inputs
        found, given = behaviour(*self.models, inputs.report, self.settings.seed)
        if found.agreement < 1:
            both = model_answers(model, inputs.select), given
            found.near_miss = near_miss(
                inputs.written, inputs.select, inputs.report, both, model.n_logits
            )
        return found

    def _other_heads(self) -> OtherHeads | None:
        """A head that is needed may do a small share of a count, so it is offered to each."""
        judge, model, seed = self._judge, self.models[0], self.settings.seed
        if not any(x.credited for x in self.findings.values()):
            return None
        samples, credited = self.experiments[-1].samples, judge.credited_heads
        others = other_heads(model, credited, *samples, seed)
        if others.alone:
            judge.absorb(
                [Site.parse(head) for head in sorted(others.alone, key=others.alone.__getitem__)][
                    :8
                ]
            )
        if judge.credited_heads == credited:
            return others
        return other_heads(model, judge.credited_heads, *samples, seed)

    def _subspaces(self) -> list[SubspaceRecord]:
        """For each step that was not found whole, or one of those that cannot be told apart."""
        wanted = {
            name: x.place.experiment
            for name, x in self.findings.items()
            if x.level in (Level.NOT_FOUND, Level.PARTIAL)
            and x.place
            and (name,) in x.place.experiment.testable
        }
        records: list[SubspaceRecord] = []
        for name in track(list(wanted), "Searching subspaces", self._progress):
            experiment = wanted[name]
            if any(experiment.same_effect((name,), tuple(x.steps)) for x in records):
                continue
            if not (record := das.search(self._judge.writers[experiment], (name,))):
                continue
            records.append(record)
            self._judge.consider_subspace(name, record)
        return records

    def _attention(self) -> list[AttentionRecord]:
        records = []
        for step in self.program.steps:
            place = self.findings[step.name].credited
            if place and own_count(step):
                heads = sorted({site.owner for site in place.sites if site.owner})
                records += compare_patterns(self.models, self.inputs.report, step.name, heads)
        return records
