"""A bridge as a `Model`: which of our ways of running it give the logits of the user's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor, nn

from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import (
    Logits,
    bidirectional,
    check_logits,
    difference,
    is_close,
    rounding_of,
)
from circuitmatch.models.edits import Edit
from circuitmatch.models.importers.bridge import Unknown, transformer_of
from circuitmatch.models.model import Model
from circuitmatch.models.network import Network
from circuitmatch.sites import Site

SMALL = 20_000_000
"""A model of up to this many weights is checked on long inputs, and may be traced."""
_SHORT, _LONG = 128, 1_024
_STREAM = ("mid", "post")


@dataclass(frozen=True)
class Trial:
    """Random inputs, with the logits that the user's own model gives for them."""

    ids: Int[Tensor, "seq pos"]
    inputs: dict[str, Int[Tensor, "seq pos"]]
    logits: Logits
    rounding: float

    @classmethod
    def of(cls, model: nn.Module, tokens: int, n_ctx: int | None, name: str) -> "Trial":
        generator = torch.Generator().manual_seed(0)
        most = _LONG if sum(x.numel() for x in model.parameters()) <= SMALL else _SHORT
        length = min(n_ctx or most, most)
        ids = torch.randint(tokens, (2, length), generator=generator)
        offsets = torch.randint((n_ctx or most) - length + 1, (2, 1), generator=generator)
        inputs = {"position_ids": offsets + torch.arange(length), "attention_mask": ids**0}
        check_logits(logits := _logits(model, ids, inputs), name)
        return cls(
            ids, inputs, logits, rounding_of(lambda: _logits(model, ids, inputs), model, logits)
        )

    def gap(self, model: Callable[..., Any]) -> float:
        return difference(_logits(model, self.ids, self.inputs), self.logits)


def _logits(model: Callable[..., Any], ids: Tensor, inputs: dict[str, Tensor]) -> Logits:
    found = model(ids, **inputs)
    return getattr(found, "logits", found)


@torch.no_grad()
def represented(bridge: Any, trial: Trial, name: str) -> Model | None:
    """Return the model as a `Transformer`, if we have one that passes the trial."""
    try:
        transformer = transformer_of(bridge).eval()
        gap = trial.gap(transformer)
    except (Unknown, AttributeError, RuntimeError, TypeError):  # An option has changed its layers.
        return None
    if not is_close(gap, trial.rounding):
        return None
    network = Network(transformer, bridge, read_bridge=transformer_of)
    return Model(network, name, parity=gap, rounding=trial.rounding)


def through_hooks(bridge: Any, gap: float, trial: Trial, name: str) -> Model:
    """Return the model as its bridge runs it. Each hook must be seen to work, and the model must
    not look ahead."""
    model = Model(Network(None, bridge), name, parity=gap, shortcuts=False, rounding=trial.rounding)
    rng, cfg = np.random.default_rng(0), model.cfg
    vocab = Vocab.of(map(str, range(min(cfg.d_vocab, 1_000))))
    rows = rng.integers(len(vocab), size=(4, min(cfg.n_ctx, 32)))
    batch = Batch.from_symbols(vocab, list(rows))
    try:
        wanted = model.run(batch).logits
    except Exception as error:  # An adapter may reject position ids or a mask in any way.
        raise ModelError(f"TransformerLens cannot run {name}: {brief(error)}") from None
    early = batch.place < batch.lengths[0] // 2
    if early.any() and not _agree(model, model.run(batch, early).logits, wanted[early]):
        raise bidirectional(name)
    one, other = (batch.take(np.array([k])) for k in (0, 1))
    kinds = {x.kind: model.sites_of(x.kind) for x in model.sites if x.kind != "kv"}
    broken = (x for own in kinds.values() if not _works(model, own, one, other) for x in own)
    model = replace(model, unhooked=frozenset(broken))
    if len(model.sites_of("head")) < cfg.n_layers * cfg.n_heads or not cfg.n_heads:
        raise ModelError(
            f"TransformerLens cannot patch an attention head in every layer of {name}, so a "
            "verdict could miss what the other layers do"
        )
    return model


def _agree(model: Model, logits: Logits, wanted: Logits) -> bool:
    return is_close(difference(logits, wanted), model.rounding)


def _works(model: Model, sites: tuple[Site, ...], base: Batch, source: Batch) -> bool:
    """Whether these sites, of one kind, can be read, and an edit of them reaches what follows."""
    try:
        old, new = (model.run(x, read=sites) for x in (base, source))
        rows, last = torch.arange(len(base.symbols)), sites[-1]
        values = {x: new.activations[x] + (last.kind not in _STREAM) for x in sites}
        found = model.run(base, edits={x: Edit(values[x], rows) for x in sites}).logits
    except (LookupError, RuntimeError, ValueError):  # It never fired, or has another shape.
        return False
    if any(x.shape != (len(rows), model.width(site)) for site, x in values.items()):
        return False
    # The stream is all that later layers see. An edit of a branch need only have an effect.
    if last.kind in _STREAM:
        return _agree(model, found, new.logits)
    return not found.equal(old.logits)
