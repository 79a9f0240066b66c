"""The reference pass, through TransformerLens' hooks. No other module knows a hook's name."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.models.frames import Frame
from circuitmatch.models.passes import Request, Run
from circuitmatch.models.transformer import Transformer
from circuitmatch.sites import EVERY_HEAD, Site

_HOOKS = {
    "pos": "hook_pos_embed",
    "embed": "blocks.0.hook_resid_pre",
    "q": "blocks.{layer}.attn.hook_q",
    "k": "blocks.{layer}.attn.hook_k",
    "v": "blocks.{layer}.attn.hook_v",
    "head": "blocks.{layer}.attn.hook_z",
    "mid": "blocks.{layer}.hook_resid_mid",
    "mlp": "blocks.{layer}.hook_mlp_out",
    "post": "blocks.{layer}.hook_resid_post",
}


def hook_name(site: Site) -> str:
    return _HOOKS[site.kind].format(layer=site.layer)


def hooked_pass(bridge: Any, frame: Frame, request: Request, columns: Tensor | None) -> Run:
    every, found = frame.every, {}

    def part(activation: Tensor, site: Site) -> Float[Tensor, "seq pos d"]:
        if site.head == EVERY_HEAD:
            return activation.flatten(2)
        return activation[:, :, site.head] if site.owner else activation

    def whole(activation: Tensor) -> Tensor:
        # Position embeddings may come as one row, or as rows that share memory.
        return activation.expand(len(frame.lengths), *activation.shape[1:])

    def edit(site: Site, activation: Tensor, hook: object) -> Tensor:
        old = every.unpadded(part(whole(activation), site))
        new = every.padded(request.edits[site].applied(old, every.cells))
        # A tensor returned from the middle of a block would miss the skip connection.
        edited = activation if site.kind == "mid" else whole(activation).contiguous().clone()
        part(edited, site).copy_(new)
        return edited

    def read(site: Site, activation: Tensor, hook: object) -> None:
        values = every.unpadded(part(whole(activation), site))
        is_everywhere = request.rows(frame, site, bridge.cfg.n_layers) is every
        found[site] = values if is_everywhere else frame.of_wanted(values)

    hooks: list[tuple[str, Any]] = [(hook_name(x), partial(edit, x)) for x in request.edits]
    hooks += [(hook_name(site), partial(read, site)) for site in request.read]
    logits = frame.of_wanted(every.unpadded(_run(bridge, frame, hooks)))
    logits = logits if columns is None else logits[:, columns]
    return Run(logits if request.logits else logits[:, :0], found)


def attention(bridge: Any, frame: Frame, heads: list[Site]) -> dict[Site, Tensor]:
    found = {}

    def read(head: Site, pattern: Tensor, hook: object) -> None:
        found[head] = pattern[:, head.head].float()

    _run(bridge, frame, [(f"blocks.{x.layer}.attn.hook_pattern", partial(read, x)) for x in heads])
    return found


def _run(bridge: Any, frame: Frame, hooks: list[tuple[str, Any]]) -> Tensor:
    ids = frame.every.padded(frame.ids)
    own = {"lengths": frame.lengths} if isinstance(bridge.original_model, Transformer) else {}
    # Without a mask, Hugging Face reads repeated position ids as packed sequences.
    return bridge.run_with_hooks(
        ids,
        position_ids=frame.every.padded(frame.every.positions),
        attention_mask=torch.ones_like(ids),
        fwd_hooks=hooks,
        **own,
    )
