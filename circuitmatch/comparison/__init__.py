"""Ranking several programs on one model."""

from circuitmatch.comparison.api import Ranking, compare

__all__ = ["Ranking", "compare"]
