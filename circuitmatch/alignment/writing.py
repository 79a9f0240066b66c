"""Writing: setting one step to a new value in the model, through a fitted encoder."""

from typing import Literal

import numpy as np

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.idle_terms import IdleTerms
from circuitmatch.alignment.outcomes import Outcome
from circuitmatch.alignment.records import EncoderRecord, WritingRecord
from circuitmatch.alignment.scores import Bench
from circuitmatch.crasp.relevance import needed
from circuitmatch.probes.design import Design
from circuitmatch.probes.directions import Directions
from circuitmatch.probes.encoder import Encoder, fit_encoder
from circuitmatch.sites import Sites, names

Mode = Literal["add", "replace"]
MODES: tuple[Mode, ...] = ("add", "replace")


class Writer:
    """Fits each encoder once, and keeps a record of all that it measured."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.idle_terms = IdleTerms(experiment.samples)
        self._designs: dict[Steps, Design] = {}
        self._directions: dict[Steps, tuple[Directions, Directions]] = {}
        self._encoders: dict[tuple[Steps, Sites], list[Encoder]] = {}
        self._written: dict[tuple[str, Steps, Sites, Mode], WritingRecord] = {}

    def design(self, steps: Steps) -> Design:
        if steps not in self._designs:
            experiment = self.experiment
            self._designs[steps] = Design(steps, *experiment.samples, experiment.settings.seed)
        return self._designs[steps]

    def directions(self, steps: Steps) -> tuple[Directions, Directions]:
        """In the model and in its control."""
        if steps not in self._directions:
            sites = tuple(x for x in self.experiment.swept if not x.is_read)
            real, control = (
                Directions(x, self.design(steps), sites) for x in self.experiment.models
            )
            self._directions[steps] = real, control
        return self._directions[steps]

    def encoder(self, steps: Steps, sites: Sites) -> Encoder:
        if (steps, sites) not in self._encoders:
            models = self.experiment.models
            fitted = [fit_encoder(x, self.design(steps), sites, x is models[0]) for x in models]
            self._encoders[steps, sites] = fitted
        return self._encoders[steps, sites][0]

    def write(
        self, name: str, steps: Steps, sites: Sites, mode: Mode = "add"
    ) -> WritingRecord | None:
        """Give one of `steps` its source's value and keep the others. None if that is untestable.

        `add` adds E(new) - E(old), and so keeps whatever else the sites hold. `replace` sets them
        to E(new), and so tests that they hold nothing else that matters.
        """
        if (name,) not in self.experiment.testable:
            return None
        key = name, steps, sites, mode
        if key not in self._written:
            self.encoder(steps, sites)
            trial = self.experiment.report
            benches = zip((trial.real, trial.control), self._encoders[steps, sites], strict=True)
            outcomes = (_written(bench, encoder, name, mode) for bench, encoder in benches)
            self._written[key] = WritingRecord(**trial.fields((name,), sites, *outcomes), mode=mode)
        return self._written[key]

    @property
    def writing(self) -> list[WritingRecord]:
        return list(self._written.values())

    @property
    def encoders(self) -> list[EncoderRecord]:
        return [
            EncoderRecord(
                steps=list(steps),
                sites=names(sites),
                encoding=real.encoding,
                fit=real.fit,
                beyond_answer=real.beyond_answer,
                readable=real.readable,
                control=control.fit,
                rows=len(real.design.cells[real.design.test]),
            )
            for (steps, sites), (real, control) in self._encoders.items()
        ]


def _written(bench: Bench, encoder: Encoder, name: str, mode: Mode) -> Outcome:
    pairs, design = bench.pairs, encoder.design
    base, swapped = pairs.base, pairs.swapped((name,))
    # The new value can matter at positions where the old one did not.
    also = needed(swapped, base.readout, pairs.cells)[name].cells
    cells = np.union1d(base.needed[name].cells, also)
    old = {step: design.matrix(step, base, base.trace, cells) for step in design.views}
    new = old | {name: design.matrix(name, base, swapped, cells)}
    before, after = (design.features(x, encoder.encoding, base.batch, cells) for x in (old, new))
    if mode == "add":
        values = encoder.change(after - before)
    else:
        values = encoder.activation(after, design.context(base.batch, cells))
    logits = bench.patcher.write(encoder.sites, cells, values, add=mode == "add")
    return bench.gauge.outcomes([logits])[0]
