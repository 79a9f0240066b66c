"""Training and analysing many models into one table."""

from circuitmatch.sweep.grid import Cell, read_grid
from circuitmatch.sweep.run import read_results, sweep

__all__ = ["Cell", "read_grid", "read_results", "sweep"]
