"""Training small transformers on tasks."""

from circuitmatch.training.loop import train
from circuitmatch.training.recipe import Recipe

__all__ = ["Recipe", "train"]
