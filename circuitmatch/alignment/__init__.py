"""Matching a model to a program: the search, the five tests, the verdict and the diagnostics."""
