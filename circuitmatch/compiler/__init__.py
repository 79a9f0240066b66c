"""From a program to a softmax transformer that computes it exactly, at known sites."""

from circuitmatch.compiler.compiled import CompiledModel, compile
from circuitmatch.compiler.layout import Disguise
from circuitmatch.compiler.need import needed_tokens

__all__ = ["CompiledModel", "Disguise", "compile", "needed_tokens"]
