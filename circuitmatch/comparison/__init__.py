"""Ranking several programs on one model."""
