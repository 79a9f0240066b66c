"""What a program says a model should output, and where, in a form that logits can match."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy.sparse import csr_array

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.trace import Trace
from circuitmatch.data.batch import Cells
from circuitmatch.data.vocab import EOS, PAD, SEP, Vocab, integer
from circuitmatch.errors import ProgramError

Answers = Int[np.ndarray, "n"]
"""One integer a position, equal where the outputs are equal."""
UNDEFINED = -1


class Declarations(Protocol):
    """The lines of a `Program` that say how its output is read."""

    @property
    def steps(self) -> tuple[s.Step, ...]: ...
    @property
    def outputs(self) -> tuple[s.Output, ...]: ...
    @property
    def scoring(self) -> s.Scoring | None: ...
    @property
    def vocab(self) -> Vocab | None: ...
    @property
    def classes(self) -> Vocab | None: ...
    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...


@dataclass(frozen=True)
class Readout:
    """A program's `predict` and `score` lines, with what they leave unsaid filled in."""

    mode: str
    outputs: tuple[s.Output, ...]
    where: s.Expr | None
    vocab: Vocab
    width: int
    """Logits that are compared: the model's, or two for a label."""
    classes: Vocab | None = None

    @classmethod
    def of(
        cls, program: Declarations, width: int | None = None, default_mode: str | None = None
    ) -> "Readout":
        """Return how a program's output is read.

        `width` is the number of logits that the model gives; by default, enough.
        """
        assert program.vocab is not None
        last, outputs = program.steps[-1], program.outputs
        is_label = not outputs and not last.indices and (last.is_boolean or not program.classes)
        scoring = program.scoring or s.Scoring("label" if is_label else default_mode or "token")
        if scoring.mode == "label":
            if last.indices or not last.is_boolean:
                cause = f"a label is read against the last step, and {last.name} is not a Boolean"
                raise ProgramError(f"{cause}; add predict lines", name=program.name)
            if width and width > 2:
                raise ProgramError(
                    f"the last step {last.name} is read as a label, which needs a model with one "
                    f"or two logits, and this one has {width}; say which token is which, as in "
                    f"'predict TOKEN when {last.name}', and score token or set",
                    name=program.name,
                )
            label = s.Output(s.Symbol("true"), s.Ref(last.name))
            return cls("label", (label,), scoring.where, program.vocab, 2)
        names = program.classes or program.vocab
        if program.classes and not names.has_own_ids and width not in (None, len(names)):
            raise ProgramError(
                f"the classes line names {len(names)} logits, and the model has {width}; list "
                "them all, in order",
                name=program.name,
            )
        outputs = tuple(
            x for y in outputs or [_implied(program, scoring)] for x in _by_class(y, program)
        )
        found = cls(scoring.mode, outputs, scoring.where, program.vocab, 0, program.classes)
        found = replace(found, width=width or max(names.ids) + 1)
        for output in outputs:
            columns = found.columns(output)
            if not 0 <= columns.max(initial=0) < found.width:
                cause = f"the model has {width} logits, too few to predict {output.token.name}"
                if columns.max() < 0:
                    cause = f"{output.token.name} ranges over tokens, and no class is named as one"
                raise ProgramError(cause, *output.token.at, program.name, program.source)
        return found

    @property
    def names(self) -> Vocab:
        """Of the logits."""
        return self.classes or self.vocab

    def columns(self, output: s.Output) -> Int[np.ndarray, "symbol"]:
        """Return the logit of an output's token, or of each symbol: -1 where it has none."""
        if not output.index:
            return self.names.id_array[[self.names.symbols[output.token.name]]]
        return np.where(self.vocab.sigma | (not output.index.in_sigma), self._logits, -1)

    @cached_property
    def _logits(self) -> Int[np.ndarray, "symbol"]:
        if not self.classes:
            return self.vocab.id_array
        own = [self.classes.symbols.get(token, -1) for token in self.vocab.tokens]
        return np.append(self.classes.id_array, -1)[own]

    @property
    def steps(self) -> frozenset[str]:
        """The steps that the outputs name."""
        return frozenset().union(*(output.expr.steps for output in self.outputs))

    def scored(self, trace: Trace) -> Bool[np.ndarray, "cell"]:
        """Mark the scored cells.

        Unless the program says: a label's last position; else from `<sep>` on, if it occurs.
        """
        batch = trace.batch
        if self.where is not None:
            return trace.value(self.where, Points.at(np.arange(len(batch.symbols))))
        if self.mode == "label":
            return batch.is_last
        tokens = map(self.vocab.token_for, (SEP, EOS, PAD))
        sep, eos, pad = (batch.symbols == self.vocab.symbols.get(x, -1) for x in tokens)
        first = np.full(len(batch), len(sep))
        np.minimum.at(first, batch.sequence[sep], batch.place[sep])
        first[first == len(sep)] = 0
        return (batch.place >= first[batch.sequence]) & ~eos & ~pad

    def firing(self, trace: Trace, output: s.Output, cells: Cells) -> Points:
        """Return the cells, and tokens if it ranges over them, for which one output is true."""
        domains = {output.index.name: trace.domain(output.index)} if output.index else {}
        return trace.solve(output.expr, Points.at(cells), domains)

    def predictions(self, trace: Trace, cells: Cells) -> csr_array:
        """Return a sparse `[cell, logit]` matrix with 1 at each logit that is predicted."""
        if self.mode == "label":
            columns = trace.value(self.outputs[0].expr, Points.at(cells)).astype(np.int64)
            rows = np.arange(len(cells))
        else:
            found = [(output, self.firing(trace, output, cells)) for output in self.outputs]
            rows = np.concatenate([at.origin for _, at in found])
            columns = np.concatenate(
                [
                    self.columns(x)[at.bound[x.index.name] if x.index else np.zeros(len(at), int)]
                    for x, at in found
                ]
            )
            rows, columns = rows[columns >= 0], columns[columns >= 0]
        shape = (len(cells), self.width)
        return csr_array((np.ones(len(rows), bool), (rows, columns)), shape).astype(np.int64)

    def answers(self, predictions: csr_array) -> Answers:
        """Return a number for each row: `UNDEFINED` if it needs one token and has not."""
        if self.mode == "set":
            return np.asarray(predictions @ self._codes()) & np.iinfo(np.int64).max
        single = predictions.sum(axis=1) == 1
        return np.where(single, predictions @ np.arange(self.width), UNDEFINED)

    def answers_at(self, trace: Trace, cells: Cells) -> Answers:
        return self.answers(self.predictions(trace, cells))

    def model_predictions(self, choices: Shaped[np.ndarray, "n *width"]) -> csr_array:
        """Put a model's chosen logits, or a mask of them, in the form of `predictions`."""
        if self.mode == "set":
            return csr_array(choices).astype(np.int64)
        rows = np.arange(len(choices) + 1)
        return csr_array((np.ones_like(choices), choices, rows), (len(choices), self.width))

    def describe(self, predictions: csr_array, row: int) -> str:
        """Return one row's tokens, for people."""
        start, end = predictions.indptr[row : row + 2]
        ids = sorted(predictions.indices[start:end].tolist())
        if self.mode == "label":
            return str(ids == [1]).lower()
        tokens = dict(zip(self.names.ids, self.names.tokens, strict=True))
        text = " ".join(tokens.get(k, f"id {k}") for k in ids)
        return f"{{{text}}}" if self.mode == "set" or len(ids) != 1 else text

    def _codes(self) -> Int[np.ndarray, "width"]:
        """Return a code for each logit.

        Sums of these name a set: exactly up to 62 logits, and as a 63-bit hash beyond.
        """
        if self.width <= 62:
            return 1 << np.arange(self.width)
        return np.random.default_rng(0).integers(1, 2**63, self.width)


def _implied(program: Declarations, scoring: s.Scoring) -> s.Output:
    """Return the output of a program with no predict line, which is its last step."""
    last = program.steps[-1]
    if program.classes and not last.indices and not last.is_boolean:
        return s.Output(s.VALUE, s.Ref(last.name))
    if len(last.indices) != 1 or not last.is_boolean:
        raise ProgramError(
            f"score {scoring.mode} needs predict lines, or a last step that is a Boolean family "
            "with one index, or a count and a classes line",
            name=program.name,
        )
    token = s.Symbol(last.indices[0].name, is_index=True)
    return s.Output(token, s.Ref(last.name, (token,)), last.indices[0])


def _by_class(output: s.Output, program: Declarations) -> list[s.Output]:
    """Write `predict H` as one line for each class that is an integer."""
    if output.token != s.VALUE:
        return [output]
    names = program.classes or program.vocab
    assert names
    values = {name: value for name in names.tokens if (value := integer(name)) is not None}
    if not values:
        cause = f"a count is predicted, but no output ({str(names)[:80]}) is an integer"
        raise ProgramError(f"{cause}; name them, as in classes 0..16", name=program.name)
    return [
        s.Output(s.Symbol(name), s.Compare("==", output.expr, s.Number(value)))
        for name, value in values.items()
    ]
