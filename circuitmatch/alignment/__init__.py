"""Matching a model to a program: search, validation, diagnostics and the verdict."""

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.settings import Settings
from circuitmatch.report.records import Report

__all__ = ["Analysis", "Report", "Settings"]
