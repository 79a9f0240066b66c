"""Loading transformers into TransformerLens, and running them."""

from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.frames import Edit, Patch
from circuitmatch.models.loading import load_model
from circuitmatch.models.model import Model
from circuitmatch.models.runner import Runner

__all__ = ["Checkpoint", "Edit", "Model", "Patch", "Runner", "load_model"]
