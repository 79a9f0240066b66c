"""Match trained transformers to C-RASP programs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from circuitmatch.crasp import Program, Trace, load_program, parse_program
from circuitmatch.data.batch import Batch
from circuitmatch.data.inputs import read_inputs
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import CircuitMatchError
from circuitmatch.sites import Site

if TYPE_CHECKING:
    from circuitmatch import tasks
    from circuitmatch.comparison.api import compare
    from circuitmatch.compiler import compile
    from circuitmatch.discovery.api import discover
    from circuitmatch.experiment.settings import Settings
    from circuitmatch.heads.api import describe_heads
    from circuitmatch.languages.decision import Decision, decide
    from circuitmatch.mending.api import repair
    from circuitmatch.mending.result import Mended
    from circuitmatch.models import Model, load_model
    from circuitmatch.result import Alignment, analyze, validate
    from circuitmatch.tracking.api import Tracked, track
    from circuitmatch.verification.api import Verification, verify

__all__ = [
    "Alignment",
    "Batch",
    "CircuitMatchError",
    "Decision",
    "Mended",
    "Model",
    "Program",
    "Settings",
    "Site",
    "Trace",
    "Tracked",
    "Verification",
    "Vocab",
    "analyze",
    "compare",
    "compile",
    "decide",
    "describe_heads",
    "discover",
    "load_model",
    "load_program",
    "parse_program",
    "read_inputs",
    "repair",
    "tasks",
    "track",
    "validate",
    "verify",
]

# torch and TransformerLens take seconds to import, and the interpreter needs neither.
_LAZY = {
    "Alignment": "result",
    "analyze": "result",
    "validate": "result",
    "track": "tracking.api",
    "Tracked": "tracking.api",
    "compare": "comparison.api",
    "discover": "discovery.api",
    "decide": "languages.decision",
    "Decision": "languages.decision",
    "verify": "verification.api",
    "Verification": "verification.api",
    "repair": "mending.api",
    "Mended": "mending.result",
    "describe_heads": "heads.api",
    "compile": "compiler",
    "Model": "models",
    "load_model": "models",
    "Settings": "experiment.settings",
}


def __getattr__(name: str) -> Any:
    if name == "tasks":
        return import_module("circuitmatch.tasks")
    if name in _LAZY:
        return getattr(import_module(f"circuitmatch.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'circuitmatch' has no attribute {name!r}")
