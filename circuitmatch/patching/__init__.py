"""Interventions on a model. They know activations and cells, and no program."""

from circuitmatch.patching.heads import sweep_sites

__all__ = ["sweep_sites"]
