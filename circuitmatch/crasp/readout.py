"""What a program says a model should output, and where, in a form that logits can match."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy.sparse import csr_array

from circuitmatch.batch import Cells
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.trace import Trace
from circuitmatch.errors import ProgramError
from circuitmatch.vocab import EOS, PAD, SEP, Vocab

Answers = Int[np.ndarray, "n"]
"""One integer a position, equal where the outputs are equal."""
UNDEFINED = -1


@dataclass(frozen=True)
class Readout:
    """A program's `predict` and `score` lines, with what they leave unsaid filled in."""

    mode: str
    outputs: tuple[s.Output, ...]
    where: s.Expr | None
    vocab: Vocab
    width: int
    """Logits that are compared: the model's, or two for a label."""

    @classmethod
    def of(
        cls, program: Program, width: int | None = None, default_mode: str | None = None
    ) -> "Readout":
        """`width` is the number of logits that the model gives; by default, enough."""
        assert program.vocab is not None
        last, outputs = program.steps[-1], program.outputs
        is_label = not outputs and not last.indices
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
        width = width or max(program.vocab.ids) + 1
        if not outputs:
            if len(last.indices) != 1 or not last.is_boolean:
                raise ProgramError(
                    f"score {scoring.mode} needs predict lines, or a last step that is a Boolean "
                    "family with one index",
                    name=program.name,
                )
            token = s.Symbol(last.indices[0].name, is_index=True)
            outputs = (s.Output(token, s.Ref(last.name, (token,)), last.indices[0]),)
        for output in outputs:
            named = [program.vocab.symbols[output.token.name]] if not output.index else None
            ids = np.array(program.vocab.ids)
            if output.index and output.index.in_sigma:
                named = np.flatnonzero(program.vocab.sigma).tolist()
            if (ids if named is None else ids[named]).max(initial=0) >= width:
                cause = f"the model has {width} logits, too few to predict {output.token.name}"
                raise ProgramError(cause, *output.token.at, program.name, program.source)
        return cls(scoring.mode, outputs, scoring.where, program.vocab, width)

    @property
    def steps(self) -> frozenset[str]:
        """The steps that the outputs name."""
        return frozenset().union(*(output.expr.steps for output in self.outputs))

    def scored(self, trace: Trace) -> Bool[np.ndarray, "cell"]:
        """Unless the program says: a label's last position; else from `<sep>` on, if it occurs."""
        batch = trace.batch
        if self.where is not None:
            return trace.value(self.where, Points.at(np.arange(len(batch.symbols))))
        if self.mode == "label":
            return batch.is_last
        sep, eos, pad = (batch.symbols == self.vocab.symbols.get(t, -1) for t in (SEP, EOS, PAD))
        first = np.full(len(batch), len(sep))
        np.minimum.at(first, batch.sequence[sep], batch.place[sep])
        first[first == len(sep)] = 0
        return (batch.place >= first[batch.sequence]) & ~eos & ~pad

    def firing(self, trace: Trace, output: s.Output, cells: Cells) -> Points:
        """The cells, and tokens if it ranges over them, for which one output is true."""
        domains = {output.index.name: trace.domain(output.index)} if output.index else {}
        return trace.solve(output.expr, Points.at(cells), domains)

    def predictions(self, trace: Trace, cells: Cells) -> csr_array:
        """A sparse `[cell, logit]` matrix with 1 at every logit that the program predicts."""
        if self.mode == "label":
            columns = trace.value(self.outputs[0].expr, Points.at(cells)).astype(np.int64)
            rows = np.arange(len(cells))
        else:
            found = [(output, self.firing(trace, output, cells)) for output in self.outputs]
            symbols = [
                at.bound[o.index.name]
                if o.index
                else np.full(len(at), self.vocab.symbols[o.token.name])
                for o, at in found
            ]
            rows = np.concatenate([at.origin for _, at in found])
            columns = np.array(self.vocab.ids)[np.concatenate(symbols)]
        shape = (len(cells), self.width)
        return csr_array((np.ones(len(rows), bool), (rows, columns)), shape).astype(np.int64)

    def answers(self, predictions: csr_array) -> Answers:
        """`UNDEFINED` where one token is read and the program predicts none, or several."""
        if self.mode == "set":
            return np.asarray(predictions @ self._codes()) & np.iinfo(np.int64).max
        single = predictions.sum(axis=1) == 1
        return np.where(single, predictions @ np.arange(self.width), UNDEFINED)

    def answers_at(self, trace: Trace, cells: Cells) -> Answers:
        return self.answers(self.predictions(trace, cells))

    def model_predictions(self, choices: Shaped[np.ndarray, "n *width"]) -> csr_array:
        """A model's chosen logit at each cell, or a mask of them, in the form of `predictions`."""
        if self.mode == "set":
            return csr_array(choices).astype(np.int64)
        rows = np.arange(len(choices) + 1)
        return csr_array((np.ones_like(choices), choices, rows), (len(choices), self.width))

    def describe(self, predictions: csr_array, row: int) -> str:
        """One row's tokens, for people."""
        start, end = predictions.indptr[row : row + 2]
        ids = sorted(predictions.indices[start:end].tolist())
        if self.mode == "label":
            return str(ids == [1]).lower()
        tokens = dict(zip(self.vocab.ids, self.vocab.tokens, strict=True))
        text = " ".join(tokens.get(k, f"id {k}") for k in ids)
        return f"{{{text}}}" if self.mode == "set" or len(ids) != 1 else text

    def _codes(self) -> Int[np.ndarray, "width"]:
        """Sums of these name a set: exactly up to 62 logits, and as a 63-bit hash beyond."""
        if self.width <= 62:
            return 1 << np.arange(self.width)
        return np.random.default_rng(0).integers(1, 2**63, self.width)
