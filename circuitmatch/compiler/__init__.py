"""From a program to a softmax transformer that computes it exactly, at known sites."""

from circuitmatch.compiler.compiled import CompiledModel, compile
from circuitmatch.compiler.layout import Disguise

__all__ = ["CompiledModel", "Disguise", "compile"]
