"""The C-RASP language. It knows no model, and does not import torch."""

from circuitmatch.crasp.parser import load_program, parse_program
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.trace import Trace

__all__ = ["Program", "Trace", "load_program", "parse_program"]
