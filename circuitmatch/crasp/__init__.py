"""The C-RASP language. It knows no model, and does not import torch."""

from circuitmatch.crasp.fragment import Fragment, fragment
from circuitmatch.crasp.parser import load_program, parse_program
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.rewrite import neighbours
from circuitmatch.crasp.trace import Borrowed, Trace

__all__ = [
    "Borrowed",
    "Fragment",
    "Program",
    "Trace",
    "fragment",
    "load_program",
    "neighbours",
    "parse_program",
]
