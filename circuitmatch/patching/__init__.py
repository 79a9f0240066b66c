"""Interventions on a model. They know activations and cells, and no program."""

from circuitmatch.patching.ablation import mean_ablations
from circuitmatch.patching.heads import sweep_sites
from circuitmatch.patching.interchange import Patcher

__all__ = ["Patcher", "mean_ablations", "sweep_sites"]
