"""The quantities of Huang et al.'s theory (arXiv 2410.02140), measured on real models."""

from circuitmatch.theory.inference import Candidate, infer
from circuitmatch.theory.invariance import Invariance, translation_invariance
from circuitmatch.theory.regularizer import Regularizer, regularizer

__all__ = [
    "Candidate",
    "Invariance",
    "Regularizer",
    "infer",
    "regularizer",
    "translation_invariance",
]
