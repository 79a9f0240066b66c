"""Loading transformers into TransformerLens, and running them."""

from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.frames import Edit
from circuitmatch.models.loading import load_model
from circuitmatch.models.model import Model
from circuitmatch.models.passes import Run
from circuitmatch.models.runner import Runner

__all__ = ["Checkpoint", "Edit", "Model", "Run", "Runner", "load_model"]
