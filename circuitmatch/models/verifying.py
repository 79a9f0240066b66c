"""The last check at load: which passes and hooks of a model can be trusted."""

from dataclasses import replace

import numpy as np
import torch

from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import difference
from circuitmatch.models.frames import Edit
from circuitmatch.models.model import Model
from circuitmatch.sites import Site

_STREAM = ("mid", "post")


def verified(model: Model) -> Model:
    """Check that the model can be read and patched.

    Our short pass is used if it equals the bridge's. If not, each hook must be seen to work, and
    the model must not look ahead.
    """
    rng, cfg = np.random.default_rng(0), model.cfg
    vocab = Vocab.of(map(str, range(min(cfg.d_vocab, 1_000))))
    rows = rng.integers(len(vocab), size=(4, min(cfg.n_ctx, 32)))
    rows[-1] = np.resize(rng.permutation(len(vocab)), rows.shape[1])
    batch = Batch.from_symbols(vocab, list(rows))
    batch = batch.with_offsets(rng.integers(cfg.n_ctx - batch.lengths + 1))
    hooked = replace(model, shortcuts=False)
    try:
        wanted = hooked.run(batch).logits
    except Exception as error:  # An adapter may reject position ids or a mask in any way.
        raise ModelError(f"TransformerLens cannot run {model.name}: {brief(error)}") from None
    if _short_pass_gives(model, batch, wanted):
        return model
    early = batch.place < batch.lengths[0] // 2
    if (
        early.any()
        and not difference(hooked.run(batch, early).logits, wanted[early], model.rounding)[1]
    ):
        raise ModelError(f"{model.name} has bidirectional attention, and C-RASP only looks back")
    one, other = (batch.take(np.array([k])).with_offsets(np.zeros(1, int)) for k in (0, 1))
    kinds = {x.kind: hooked.sites_of(x.kind) for x in hooked.sites if x.kind != "kv"}
    broken = (x for own in kinds.values() if not _works(hooked, own, one, other) for x in own)
    hooked = replace(hooked, unhooked=frozenset(broken))
    if len(hooked.sites_of("head")) < cfg.n_layers * cfg.n_heads or not cfg.n_heads:
        raise ModelError(
            f"TransformerLens cannot patch an attention head in every layer of {model.name}, so a "
            "verdict could miss what the other layers do"
        )
    return hooked


def _short_pass_gives(model: Model, batch: Batch, wanted: torch.Tensor) -> bool:
    try:
        return (
            bool(model.network) and difference(model.run(batch).logits, wanted, model.rounding)[1]
        )
    except (AttributeError, RuntimeError, TypeError):  # An option has changed its layers.
        return False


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
        return difference(found, new.logits, model.rounding)[1]
    return not found.equal(old.logits)
