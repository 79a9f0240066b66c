"""Loading transformers, and running them."""

from circuitmatch.models.edits import Edit
from circuitmatch.models.loading import load_model
from circuitmatch.models.model import Model

__all__ = ["Edit", "Model", "load_model"]
