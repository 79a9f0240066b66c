"""Causal abstraction: locations, interventions and their accuracy. No search, and no verdicts."""

from circuitmatch.causal.counterfactuals import Counterfactuals, Interchange
from circuitmatch.causal.hypothesis import Hypothesis, Location, Subspace, Variable
from circuitmatch.causal.metric import iia
from circuitmatch.causal.runner import InterventionRunner
from circuitmatch.causal.sources import Sampler

__all__ = [
    "Counterfactuals",
    "Hypothesis",
    "Interchange",
    "InterventionRunner",
    "Location",
    "Sampler",
    "Subspace",
    "Variable",
    "iia",
]
