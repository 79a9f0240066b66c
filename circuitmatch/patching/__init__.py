"""Patching without a program."""

from circuitmatch.patching.heads import sweep_sites

__all__ = ["sweep_sites"]
