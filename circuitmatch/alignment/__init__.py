"""Matching a model to a program: pairs, search, scores and verdicts."""

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.records import Report
from circuitmatch.alignment.settings import Settings

__all__ = ["Analysis", "Report", "Settings"]
