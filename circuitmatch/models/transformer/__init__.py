"""The one transformer that every model is read into, and its one forward pass."""

from circuitmatch.models.transformer.attention import Attention
from circuitmatch.models.transformer.blocks import Block, Sizes, Transformer
from circuitmatch.models.transformer.flow import Flow
from circuitmatch.models.transformer.layers import MLP, Cap, Embedding, Gain, Linear, Norm

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Cap",
    "Embedding",
    "Flow",
    "Gain",
    "Linear",
    "Norm",
    "Sizes",
    "Transformer",
]
