"""From a live module to a `Model`, which must give the module's own logits."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import difference, is_close
from circuitmatch.models.importers.module.graph import Unmapped
from circuitmatch.models.importers.module.lengths import scales_by_length
from circuitmatch.models.importers.module.running import MAX_CONTEXT, Subject
from circuitmatch.models.importers.module.structure import Structure
from circuitmatch.models.model import Model
from circuitmatch.models.network import Network
from circuitmatch.models.transformer import Transformer

_CHECKS = 4
_SQUASHINGS = {"softmax": nn.Softmax(-1), "sigmoid": nn.Sigmoid()}


@torch.no_grad()
def from_module(module: nn.Module, name: str, longest: int = MAX_CONTEXT) -> Model:
    """Read a copy of a user's module, for inputs of up to `longest` tokens."""
    try:
        with torch.random.fork_rng(devices=[]):
            return _mapped(Subject(module, name, longest))
    except Unmapped as error:
        raise ModelError(f"cannot map {name} to a causal transformer: {error}") from None
    except ModelError:
        raise
    except Exception as error:  # Any operation of the user's may refuse to be rerun.
        raise ModelError(f"cannot follow what {name} computes: {brief(error)}") from error


def _mapped(subject: Subject) -> Model:
    name, graphs = subject.name, {n: subject.graph(n) for n in {subject.length, subject.n_ctx}}
    structure = Structure(graphs[subject.length], graphs[subject.n_ctx], subject.n_tokens)
    transformer = structure.transformer().float().eval()
    model, notes = Model(Network(transformer), name), []
    if structure.dropped:
        notes.append(f"{name} ends in a {structure.dropped}; the logits are what it takes.")
    trials = _Trials(subject, transformer, _SQUASHINGS.get(structure.dropped, nn.Identity()))
    if not trials.are_passed_by(model):
        layers, n_ctx = structure.sublayers.heads, subject.n_ctx
        table = scales_by_length(layers, lambda n: graphs.get(n) or subject.graph(n), n_ctx)
        if table is not None:
            for block, own in zip(transformer.layers, table.float().unbind(1), strict=True):
                block.attn.by_length = own.contiguous()
            notes.append(
                f"{name} scales its attention scores by the length of the whole input, so each "
                "sequence was run at its own length, as it is with no padding."
            )
        if table is None or not trials.are_passed_by(model):
            raise ModelError(
                f"cannot map {name} to a causal transformer: each part fits at {subject.length} "
                f"tokens, but on {trials.failed_at} tokens the logits differ by {trials.gap:.2g}. "
                "Does anything but the scale of its scores depend on the length of the input, or "
                "does it branch on the tokens?"
            )
    return replace(model, parity=trials.gap, rounding=trials.rounding, notes=tuple(notes))


class _Trials:
    """Inputs of several lengths with the module's own logits, which a model runs in one batch."""

    def __init__(self, subject: Subject, transformer: Transformer, last: nn.Module) -> None:
        others = np.geomspace(2, subject.n_ctx, _CHECKS + 1).round().astype(int).tolist()
        lengths = [subject.length] * _CHECKS + [*filter(subject.takes, others[:-1]), subject.n_ctx]
        self._rows = [subject.random(n, seed) for seed, n in enumerate(lengths, 1)]
        for hidden in (x.attn.hidden for x in transformer.layers if x.attn.hidden is not None):
            # Padding at the start has nothing to attend to, and what follows is undefined.
            for row in self._rows:
                row[0] = hidden.int().argmin()
        self._wanted, self._last = [*map(subject.logits, self._rows)], last
        self.rounding = subject.rounding(self._rows[0])
        self.gap, self.failed_at = 0.0, 0
        self._subject, self._vocab = subject, Vocab.of(map(str, range(subject.n_tokens)))

    def are_passed_by(self, model: Model) -> bool:
        batch = Batch.from_symbols(self._vocab, [x.numpy() for x in self._rows])
        each = self._last(model.run(batch).logits).split(batch.lengths.tolist())
        gaps = [difference(x[-len(y) :], y) for x, y in zip(each, self._wanted, strict=True)]
        worst = int(np.argmax(gaps))
        self.gap, self.failed_at = gaps[worst], len(self._rows[worst])
        if not is_close(self.gap, self.rounding):
            # Rounding differs between inputs, and measuring it on all would take a while.
            self.rounding = max(self.rounding, self._subject.rounding(self._rows[worst]))
        return is_close(self.gap, self.rounding)
