"""Running a model with steps repaired, or set to values that the user chooses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from jaxtyping import Int

from circuitmatch.crasp.sample import Sample
from circuitmatch.crasp.trace import Override
from circuitmatch.data.ends import filled_rows
from circuitmatch.data.inputs import Sequences, read_inputs
from circuitmatch.diagnosis.repair import Repair, Repairer
from circuitmatch.diagnosis.trials import Trials
from circuitmatch.errors import InputError
from circuitmatch.experiment.hypothesis import Variable
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.splits import Splits

_PAIRS = 8_000_000


class Mechanism:
    """The located variables of a model, for a user to repair or to set.

    `chosen` are the repairs that the diagnosis chose. It keeps the inputs and none of their passes.
    """

    def __init__(
        self, splits: Splits, variables: Sequence[Variable], chosen: Sequence[Repair]
    ) -> None:
        selection, test = splits.selection, splits.test.sample
        self._selection = selection.on(selection.sample.of(selection.sample.batch))
        self._test, self._variables = test.of(test.batch), variables
        self._ends = splits.ends
        self._chosen = {x.variable: x for x in chosen}

    @cached_property
    def _repairer(self) -> Repairer:
        return Repairer(self._selection, self._variables)

    def run(
        self, inputs: Sequences | None, repair: Iterable[str], values: Mapping[str, Override]
    ) -> pd.DataFrame:
        batch = self._test.batch
        if inputs is not None:
            given = read_inputs(inputs, batch.vocab)
            batch = self._ends.apply(given.take(filled_rows(given)))
        self._repairer.model.check(batch)
        repairs = {x.variable: x for x in map(self._repair, repair)}
        repairs |= {x.variable: x for x in map(self._writing, values)}
        in_order = [repairs[x] for x in self._repairer.variables if x in repairs]
        sample, tables = self._test.of(batch), []
        sample.trace.override(values)  # Refuses a wrong shape, before the values are cut up.
        for some in _chunks(sample, _PAIRS):
            cells = batch.cells(some)
            own = {
                k: x[cells] if isinstance(x, np.ndarray) and x.ndim else x
                for k, x in values.items()
            }
            part = sample.of(batch.take(some))
            if len(part.answered):
                table = self._table(part, in_order, own)
                tables.append(table.assign(sequence=table.sequence + some[0]))
        if not tables:
            raise InputError("the program has no answer at any scored position of these inputs")
        return pd.concat(tables, ignore_index=True)

    def _table(
        self, sample: Sample, repairs: list[Repair], values: Mapping[str, Override]
    ) -> pd.DataFrame:
        readout, batch, cells = sample.readout, sample.batch, sample.answered
        trace = sample.trace.override(values)
        scorer = Scorer(self._repairer.model, sample)
        (outcome,) = scorer.outcomes([self._repairer.patch(scorer, repairs, trace)])
        given = readout.model_predictions(outcome.choices)
        wanted = readout.predictions(trace, cells)
        return pd.DataFrame(
            {
                "sequence": batch.sequence[cells],
                "position": batch.position[cells],
                "token": [batch.vocab.tokens[x] for x in batch.symbols[cells]],
                "model": [readout.describe(given, k) for k in range(len(cells))],
                "program": [readout.describe(wanted, k) for k in range(len(cells))],
                "agrees": outcome.answers == readout.answers(wanted),
            }
        )

    def _variable(self, name: str) -> Variable:
        self._test.program.step(name)
        if found := next((x for x in self._repairer.variables if name in x.steps), None):
            return found
        placed = ", ".join(x for y in self._repairer.variables for x in y.steps) or "none"
        raise InputError(f"{name} has no site of its own in this model; those that do: {placed}")

    def _repair(self, name: str) -> Repair:
        variable = self._variable(name)
        if not (options := self._repairer.options(variable)):
            raise InputError(f"{name} is a table at no head's attention, and cannot be repaired")
        # Else the mildest of those that do least harm at the training lengths.
        trials = Trials(self._repairer, self._repairer.short)
        return self._chosen.get(variable) or max(options, key=lambda x: trials.exact((x,)).mean())

    def _writing(self, name: str) -> Repair:
        if not self._repairer.can_write(variable := self._variable(name)):
            raise InputError(f"{name} is a table, which no site stores; set a step that it counts")
        return self._repairer.writing(variable, "copied")


def _chunks(sample: Sample, pairs: int) -> Iterator[Int[np.ndarray, "seq"]]:
    """Return runs of sequences that have about this many pairs of positions."""
    size = max(pairs // int(sample.batch.lengths.max()) ** 2, 1)
    every = np.arange(len(sample.batch))
    return (every[k : k + size] for k in range(0, len(every), size))
