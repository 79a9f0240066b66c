"""What a model does instead of a program, and why it fails on longer inputs."""

from circuitmatch.explanation.api import Given, explain, read_longer
from circuitmatch.explanation.running import Interventions

__all__ = ["Given", "Interventions", "explain", "read_longer"]
