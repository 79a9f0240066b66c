"""A Hugging Face GPT-2's forward pass, without the work that the loss does not depend on.

Padding exists only inside attention, and the last block runs only at the positions with a target.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuitmatch.models.frames import Frame, Rows


def wanted_logits(model: Any, frame: Frame) -> Float[Tensor, "n vocab"]:
    body, config, every = model.transformer, model.config, frame.every
    chance = config.resid_pdrop if model.training else 0.0

    def drop(x: Tensor) -> Tensor:
        # Comparing uniform numbers is several times faster on a CPU than drawing Bernoullis.
        return x * torch.rand_like(x).ge_(chance).div_(1 - chance) if chance else x

    def heads(x: Float[Tensor, "n d"], rows: Rows) -> Float[Tensor, "seq head pos d_head"]:
        padded = x.new_zeros(rows.cells.numel(), x.shape[1]).index_copy(0, rows.real, x)
        return padded.view(*rows.cells.shape, config.n_head, -1).transpose(1, 2)

    ids, positions = (x.flatten()[every.real] for x in (frame.ids, every.positions))
    x = drop(body.wte(ids) + body.wpe(positions))
    for block in body.h:
        rows = frame.wanted if block is body.h[-1] else every
        q, k, v = block.attn.c_attn(block.ln_1(x)).chunk(3, -1)
        if rows is not every:
            sequence = torch.arange(len(frame.ids), device=x.device)[:, None]
            place = (sequence * frame.ids.shape[1] + rows.places).flatten()[rows.real]
            kept = torch.searchsorted(every.real, place)
            x, q = x.index_select(0, kept), q.index_select(0, kept)
        q, k, v = heads(q, rows), heads(k, every), heads(v, every)
        seen = (torch.arange(k.shape[2], device=x.device) <= rows.places[..., None])[:, None]
        if chance:
            scores = (q * q.shape[-1] ** -0.5) @ k.mT + torch.where(seen, 0, -torch.inf)
            z = drop(scores.softmax(-1)) @ v
        else:
            mask = None if rows is every else seen
            z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        z = z.transpose(1, 2).flatten(2).flatten(0, 1).index_select(0, rows.real)
        x = x + drop(block.attn.c_proj(z))
        hidden = F.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh")
        x = x + drop(block.mlp.c_proj(hidden))
    return model.lm_head(body.ln_f(x))


def position_penalty(model: Any) -> Float[Tensor, ""]:
    """Return the paper's penalty: Σ over layers, heads and j ≤ i of (pᵢQ · pⱼK)², over N."""
    table, total = model.transformer.wpe.weight, []
    for block in model.transformer.h:
        q, k, _ = (
            (table @ block.attn.c_attn.weight).unflatten(1, (3, model.config.n_head, -1)).unbind(1)
        )
        total.append((q.transpose(0, 1) @ k.permute(1, 2, 0)).tril().square().sum())
    return torch.stack(total).sum() / len(table)
