"""The regularizer R(T), by which the paper's idealized learner picks among models that fit."""

from collections.abc import Iterable
from dataclasses import astuple, dataclass

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import matrix_norm, matrix_rank

from circuitmatch.arguments import checked
from circuitmatch.errors import ModelError
from circuitmatch.models import Model
from circuitmatch.theory.folding import FoldedHeads, folded


@dataclass(frozen=True)
class Regularizer:
    """The terms of R(T) (Huang et al., arXiv 2410.02140). Each norm is the largest of its kind.

    The paper's transformers have no norms, and scale their scores by log n alone. So any other
    scale, and the norms' gains and biases, are folded into the matrices beside them. A rotation
    changes no norm, and a mask has no weights, so neither adds anything.
    """

    size: int
    """Layers plus heads per layer."""
    precision: int
    """Bits in a weight."""
    attention_precision: int
    """Bits in an attention score and its exponential."""
    value_rank: int
    """Of a head's map from the stream back to the stream."""
    attention_norm: float
    """Spectral, of KᵀQ."""
    value_norm: float
    """Spectral."""
    mlp_norm: float
    """Frobenius, also of a gate and of the hidden layers of an output that is an MLP."""
    output_norm: float
    """Spectral."""
    position_norm: float
    token_norm: float
    bias_norm: float
    """Of the MLPs' hidden units, which are the paper's only biases."""
    position_attention: float
    """Σ over layers, heads and j of (p₁ᵀKᵀQ pⱼ)²: small only if attention by position is local.
    A bias by distance, less its mean, is added to those products."""

    @property
    def total(self) -> float:
        """R(T), the sum of the terms."""
        return float(sum(astuple(self)))

    @property
    def learned(self) -> float:
        """Without size, precision and rank. The architecture fixes those, since a trained head
        has full rank, and in a small model they are most of the total."""
        return self.total - self.size - self.precision - self.attention_precision - self.value_rank


@checked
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
    transformer = model.network.transformer
    if transformer is None:
        raise ModelError(
            f"{model.name} has a part that we do not represent, and is run through the hooks of "
            "TransformerLens, so we cannot say what its R(T) is"
        )
    found, bits = folded(transformer), torch.finfo(transformer.head.weight.dtype).bits
    values = [_product(x.v, x.o) for x in found.attention]
    return Regularizer(
        size=model.cfg.n_layers + model.cfg.n_heads,
        precision=bits,
        attention_precision=bits,
        value_rank=int(_largest(matrix_rank(x) for x in values)),
        attention_norm=_largest(matrix_norm(_product(x.q, x.k), 2) for x in found.attention),
        value_norm=_largest(matrix_norm(x, 2) for x in values),
        mlp_norm=_largest(x.norm() for x in found.mlp_matrices),
        output_norm=float(matrix_norm(found.output, 2)),
        position_norm=_largest([found.positions.norm(dim=1)]),
        token_norm=_largest([found.tokens.norm(dim=1)]),
        bias_norm=_largest(x.norm() for x in found.mlp_biases),
        position_attention=sum(_by_position(x, found.positions) for x in found.attention),
    )


def _largest(norms: Iterable[Tensor]) -> float:
    return max((float(x.max()) for x in norms), default=0.0)


def _by_position(heads: FoldedHeads, positions: Float[Tensor, "pos d_model"]) -> float:
    """Return the sum of the squares of the scores that positions alone give to the first key."""
    scores = ((positions @ heads.q) @ (positions[:1] @ heads.k).mT)[..., 0]
    if heads.bias is None:
        return float(scores.square().sum())
    # A constant added to a bias changes nothing, so the one that gives the least R is taken.
    bias = heads.bias.masked_fill(heads.bias.isinf(), torch.nan)
    return float((scores + bias - bias.nanmean(1, keepdim=True)).square().nansum())


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Return a small matrix for each head, with the singular values of `a @ b.mT`."""
    return torch.linalg.qr(a).R @ torch.linalg.qr(b).R.mT
