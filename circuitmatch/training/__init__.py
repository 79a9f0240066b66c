"""Training small transformers on the built-in tasks."""

from circuitmatch.training.loop import Recipe, train

__all__ = ["Recipe", "train"]
