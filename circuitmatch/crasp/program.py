"""A checked program, and the graph of its steps."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape

import numpy as np
from jaxtyping import Int

from circuitmatch.arguments import checked
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.bounds import LARGEST, overflowing
from circuitmatch.crasp.printer import format_output, format_scoring, format_step
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.trace import Override, Trace
from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import MAX_TOKENS, Vocab
from circuitmatch.errors import InputError, ProgramError, suggest

MAX_MEMBERS = 10**10


@dataclass(frozen=True)
class Program:
    """Steps in order, and the optional lines that tie them to a model. `str` prints it."""

    steps: tuple[s.Step, ...]
    outputs: tuple[s.Output, ...] = ()
    scoring: s.Scoring | None = None
    vocab: Vocab | None = None
    task: str | None = None
    name: str = field(default="", compare=False)
    source: str = field(default="", compare=False, repr=False)
    classes: Vocab | None = None
    """The names of the logits, where they are not the input tokens."""
    language: str | None = None
    """The text of the `language` line: an expression in its quotes, or an automaton in JSON."""

    def __post_init__(self) -> None:
        for symbol in (x.token for x in self.outputs if self.classes and not x.token.is_index):
            assert self.classes
            if symbol.name not in self.classes:
                hint = suggest(symbol.name, self.classes.tokens[:10_000])
                cause = f"{symbol.name} is not among the classes ({str(self.classes)[:80]}){hint}"
                raise ProgramError(cause, *symbol.at, self.name, self.source)
        if self.vocab:
            self._check_tokens(self.vocab)

    def __str__(self) -> str:
        ties = [(x, getattr(self, x)) for x in ("vocab", "classes", "task", "language")]
        scoring = [format_scoring(self.scoring)] if self.scoring else []
        blocks = [
            [f"{keyword} {value}" for keyword, value in ties if value],
            [*map(format_step, self.steps)],
            [*map(format_output, self.outputs), *scoring],
        ]
        return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"

    @checked
    def run(
        self, inputs: Batch | str | Iterable[str], overrides: Mapping[str, Override] | None = None
    ) -> Trace:
        """Interpret a batch, one space-separated sequence, or several. See `Trace.override`."""
        if not isinstance(inputs, Batch):
            lines = [inputs] if isinstance(inputs, str) else list(inputs)
            vocab = self.vocab or self.infer_vocab(line.split() for line in lines)
            inputs = Batch.from_tokens(vocab, lines)
        if self.vocab:
            inputs = inputs.with_vocab(self.vocab)
        else:
            self._check_tokens(inputs.vocab)
        self.check_bounds(int(inputs.lengths.max(initial=0)), len(inputs.vocab))
        trace = Trace(self.steps, inputs)
        return trace.override(overrides) if overrides else trace

    @checked
    def predict(self, batch: Batch | str | Iterable[str]) -> Int[np.ndarray, "n"]:
        """Return a number for the output at each scored position, or -1 where there is no single
        token.

        It is a logit's index, a label, or a code for a set. `Model.predict` gives the same form.
        """
        trace = self.run(batch)
        readout = Readout.of(self.with_vocab(trace.batch.vocab))
        return readout.answers_at(trace, np.flatnonzero(readout.scored(trace)))

    @checked
    def with_vocab(self, vocab: Vocab) -> "Program":
        """Return the same steps over this vocabulary."""
        return replace(self, vocab=vocab)

    def infer_vocab(self, sequences: Iterable[Iterable[str]]) -> Vocab:
        """Return the tokens of program and sequences: numbers by value, then the rest by name."""
        tokens = {symbol.name for symbol in self.literals()}.union(*sequences)
        return Vocab.of(sorted(tokens, key=lambda t: (len(t) if t.isdigit() else 1e9, t)))

    def step(self, name: str) -> s.Step:
        """Return the step of this name."""
        if name not in self.ancestors:
            raise InputError(f"the program has no step {name}{suggest(name, self.ancestors)}")
        return next(step for step in self.steps if step.name == name)

    @cached_property
    def ancestors(self) -> dict[str, frozenset[str]]:
        """For each step, all the steps that it depends on."""
        found: dict[str, frozenset[str]] = {}
        for step in self.steps:
            found[step.name] = step.expr.steps.union(*(found[name] for name in step.expr.steps))
        return found

    @property
    def expressions(self) -> list[s.Expr]:
        """Those of the steps, and then of the predict lines."""
        return [x.expr for x in self.steps] + [x.expr for x in self.outputs]

    @cached_property
    def size(self) -> int:
        """Its nodes, with one more for each count that has a range and leaves out `i`."""
        nodes = [node for expr in self.expressions for node in expr.walk()]
        return len(nodes) + sum(isinstance(x, s.Count) and 0 < x.near != x.far for x in nodes)

    def lineage(self, name: str) -> list[s.Step]:
        """Return the step and all that it depends on, in order."""
        return [x for x in self.steps if x.name == name or x.name in self.ancestors[name]]

    def literals(self) -> Iterator[s.Symbol]:
        """Yield every token that the program names."""
        exprs = self.expressions
        exprs += [self.scoring.where] if self.scoring and self.scoring.where else []
        symbols = [symbol for e in exprs for node in e.walk() for symbol in node.symbols]
        symbols += [] if self.classes else [x.token for x in self.outputs]
        return (x for x in symbols if not x.is_index)

    def check_bounds(self, length: int, tokens: int) -> None:
        """Refuse inputs on which an integer could wrap around."""
        if self._is_bounded or not (found := self._overflowing(length, tokens)):
            return
        name, line = (
            (found.name, found.line) if isinstance(found, s.Step) else ("a predict line", 0)
        )
        cause = (
            f"{name} can pass {LARGEST:.1e}, the largest integer, on inputs of {length:,} tokens; "
            "use smaller constants"
        )
        raise ProgramError(cause, line, 1, self.name, self.source)

    @cached_property
    def _is_bounded(self) -> bool:
        return not self._overflowing(2**32, MAX_TOKENS)

    def _overflowing(self, length: int, tokens: int) -> s.Step | s.Expr | None:
        where = [self.scoring.where] if self.scoring and self.scoring.where else []
        return overflowing(self.steps, [*(x.expr for x in self.outputs), *where], length, tokens)

    def _check_tokens(self, vocab: Vocab) -> None:
        for step in self.steps:
            at_once = max(len(step.indices), *(len(x.free) for x in step.expr.walk()))
            if len(vocab) ** at_once > MAX_MEMBERS:
                raise ProgramError(
                    f"{step.name} ranges over {at_once} indices of {len(vocab):,} tokens, and "
                    f"the limit is {MAX_MEMBERS:.0e} members; use fewer indices or tokens",
                    name=self.name,
                )
        for symbol in self.literals():
            if symbol.name not in vocab:
                cause = (
                    f"{symbol.name} is not in the vocabulary ({str(vocab)[:80]}), and nothing "
                    f"binds it as an index{suggest(symbol.name, vocab.tokens[:10_000])}"
                )
                if any(symbol is x.token for x in self.outputs):
                    cause += "; an output that is no input token needs a classes line"
                raise ProgramError(cause, *symbol.at, self.name, self.source)
        indices = {step.name: step.indices for step in self.steps}
        for ref in (node for e in self.expressions for node in e.walk() if isinstance(node, s.Ref)):
            for symbol, index in zip(ref.member, indices[ref.name], strict=True):
                literal = index.in_sigma and not symbol.is_index
                if literal and not vocab.sigma[vocab.symbols[symbol.name]]:
                    cause = f"{ref.name} ranges over Sigma, which does not have {symbol.name}"
                    raise ProgramError(cause, *symbol.at, self.name, self.source)
