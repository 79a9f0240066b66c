"""Is a step linearly readable at a site? That is evidence, and never enough for a verdict."""

from circuitmatch.probes.api import probe_data, probe_groups, probe_layers
from circuitmatch.probes.estimator import StepProbe

__all__ = ["StepProbe", "probe_data", "probe_groups", "probe_layers"]
