"""Training small transformers on tasks."""

from circuitmatch.training.loop import train
from circuitmatch.training.recipe import FITS, Recipe

__all__ = ["FITS", "Recipe", "train"]
