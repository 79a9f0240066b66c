"""Training small transformers on tasks and programs."""

from circuitmatch.training.loop import train
from circuitmatch.training.recipe import GUIDED, Recipe
from circuitmatch.training.summary import summary

__all__ = ["GUIDED", "Recipe", "summary", "train"]
