"""Is a step linearly readable at a site? That is evidence, and never enough for a verdict."""

from typing import TYPE_CHECKING, Any

from circuitmatch.probes.api import probe_data, probe_groups, probe_layers

if TYPE_CHECKING:
    from circuitmatch.probes.estimator import StepProbe

__all__ = ["StepProbe", "probe_data", "probe_groups", "probe_layers"]


def __getattr__(name: str) -> Any:
    if name == "StepProbe":
        # scikit-learn is slow to import, and an analysis does not use it.
        from circuitmatch.probes.estimator import StepProbe

        return StepProbe
    raise AttributeError(f"module 'circuitmatch.probes' has no attribute {name!r}")
