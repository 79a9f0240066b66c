"""The regularizer R(T), by which the paper's idealized learner picks among models that fit."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import matrix_norm, matrix_rank

from circuitmatch.models import Model


@dataclass(frozen=True)
class Regularizer:
    """The terms of R(T) (Huang et al., arXiv 2410.02140). Each norm is the largest of its kind.

    The paper's transformers have no LayerNorm, and no factor of 1/√d in attention. So that factor
    and the norms' gains are folded into the matrices that follow them.
    """

    size: int
    """Layers plus heads per layer."""
    precision: int
    """Bits in a weight."""
    value_rank: int
    """Of a head's map from the stream back to the stream."""
    attention_norm: float
    """Spectral, of KᵀQ."""
    value_norm: float
    """Spectral."""
    mlp_norm: float
    """Frobenius."""
    output_norm: float
    """Spectral."""
    position_norm: float
    token_norm: float
    bias_norm: float
    """Of the MLPs' hidden units, which are the paper's only biases."""
    position_attention: float
    """Σ over layers, heads and j of (p₁ᵀKᵀQ pⱼ)²: small only if attention by position is local."""

    @property
    def total(self) -> float:
        """R(T), the sum of the terms."""
        return float(sum(astuple(self)))

    @property
    def learned(self) -> float:
        """Without size, precision and rank. The architecture fixes those, since a trained head
        has full rank, and in a small model they are most of the total."""
        return self.total - self.size - self.precision - self.value_rank


@torch.no_grad()
def regularizer(model: Model) -> Regularizer:
    """Compute the paper's regularizer R(T), term by term.

    Parameters
    ----------
    model
        A loaded model.

    Returns
    -------
    Regularizer
        Its `total` is R(T). Compare `learned`, and only between models of one architecture.

    Examples
    --------
    >>> model = cm.load_model("examples/bin_majority.pt")
    >>> regularizer(model).size
    2
    """
    bridge, cfg = model.bridge, model.cfg
    positions = bridge.W_pos if model.sites_of("pos") else bridge.W_E[:1] * 0
    ranks, scores, values, from_first = [], [], [], 0.0
    mlps, biases = list[Tensor](), list[Tensor]()
    for block in bridge.blocks:
        q, k, v, o = (getattr(block.attn, f"W_{x}").float().cpu() for x in "QKVO")
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        q, k, v = (_gain(block.ln1) * x for x in (q / cfg.d_head**0.5, k, v))
        scores += matrix_norm(_product(q, k), 2).tolist()
        through = _product(v, o.mT)
        values += matrix_norm(through, 2).tolist()
        ranks += matrix_rank(through).tolist()
        table = positions.float().cpu()
        from_first += float(((table @ q) @ (table[:1] @ k).mT).square().sum())
        if mlp := getattr(block, "mlp", None):
            first, second = (getattr(mlp, f"W_{x}").float().cpu() for x in ("in", "out"))
            mlps += [(_gain(block.ln2) * first).norm(), second.norm()]
            biases += [] if mlp.b_in is None else [mlp.b_in.float().norm()]
    output = _gain(getattr(bridge, "ln_final", None)) * bridge.W_U.float().cpu()

    def largest(norms: Iterable[Tensor]) -> float:
        return max((float(x.max()) for x in norms), default=0.0)

    return Regularizer(
        size=cfg.n_layers + cfg.n_heads,
        precision=torch.finfo(bridge.W_E.dtype).bits,
        value_rank=max(ranks),
        attention_norm=max(scores),
        value_norm=max(values),
        mlp_norm=largest(mlps),
        output_norm=float(matrix_norm(output, 2)),
        position_norm=largest([positions.norm(dim=1)]),
        token_norm=largest([bridge.W_E.norm(dim=1)]),
        bias_norm=largest(biases),
        position_attention=from_first,
    )


def _gain(norm: Any) -> Float[Tensor, "#d_model 1"]:
    weight = getattr(getattr(norm, "original_component", None), "weight", None)
    return torch.ones(1, 1) if weight is None else weight.float().cpu()[:, None]


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Return a small matrix for each head, with the singular values of `a @ b.mT`."""
    return torch.linalg.qr(a).R @ torch.linalg.qr(b).R.mT
