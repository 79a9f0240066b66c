"""Loading transformers into TransformerLens, and running them."""

from circuitmatch.models.loading import load_model
from circuitmatch.models.model import Model

__all__ = ["Model", "load_model"]
