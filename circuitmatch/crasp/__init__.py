"""The C-RASP language. It knows no model, and does not import torch."""

from circuitmatch.crasp.parser import load_program, parse_program
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.rewrite import neighbours
from circuitmatch.crasp.trace import Borrowed, Trace

__all__ = ["Borrowed", "Program", "Trace", "load_program", "neighbours", "parse_program"]
