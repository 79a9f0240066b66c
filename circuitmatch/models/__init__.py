"""Loading transformers into TransformerLens, and running them."""

from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.hooks import Edit
from circuitmatch.models.loading import load_model
from circuitmatch.models.model import Model, Run

__all__ = ["Checkpoint", "Edit", "Model", "Run", "load_model"]
