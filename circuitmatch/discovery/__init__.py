"""Finding a program for a model, from its outputs and activations alone."""

from circuitmatch.discovery.api import Discovery, discover

__all__ = ["Discovery", "discover"]
