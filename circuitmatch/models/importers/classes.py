"""The class that a saved model names. One of the user's own may compute anything."""

from typing import Any

from circuitmatch.errors import ModelError
from circuitmatch.models.files import entries
from circuitmatch.models.importers.options import Options

NO_POSITIONS = "The model has no position embeddings, so it is run without them (NoPE)."
WITHOUT_POSITIONS = "NoPEGPT2LMHeadModel"

_PUBLISHED = (WITHOUT_POSITIONS, "RegGPT2LMHeadModel", "GPT2BCELMHeadModel")
"""The classes of Huang et al.'s code. The others differ from GPT-2 in their loss alone."""


def is_stock(path: str) -> bool:
    """Return whether a dotted name lies in PyTorch or in Hugging Face's library."""
    return path.partition(".")[0] in ("torch", "transformers")


def check_class(options: Options) -> None:
    """Refuse a config that names a class whose code we do not have, unless the user vouches that
    it computes what a stock class does."""
    config = options.merged
    named, remote = config.get("architectures"), config.get("auto_map")
    own = [str(x) for x in named if x not in _PUBLISHED] if isinstance(named, list) else []
    if own:
        import transformers

        own = [x for x in own if not hasattr(transformers, x)]
    if isinstance(remote, dict) and "architectures" not in options.sources["--config"]:
        own += [str(x) for key, x in remote.items() if str(key).startswith("AutoModel")]
    if own:
        raise _refusal(options.name, own[0])


def check_pickled(stored: Any, name: str, is_inside: bool = False, depth: int = 20) -> None:
    """Refuse a pickled Hugging Face model that is, or has a part that is, of the user's class."""
    own = entries(stored)
    is_module = "_modules" in own
    is_inside |= is_module and _class_of(own.get("config")).startswith("transformers.")
    path = _class_of(stored)
    is_known = is_stock(path) or path.rpartition(".")[2] in _PUBLISHED
    if is_module and is_inside and not is_known:
        raise _refusal(name, path)
    for part in (entries(own["_modules"]) if is_module else own).values() if depth else ():
        if isinstance(part, dict):
            check_pickled(part, name, is_inside and not path.endswith(WITHOUT_POSITIONS), depth - 1)


def _class_of(stored: Any) -> str:
    return str(getattr(stored, "named", ""))


def _refusal(name: str, kind: str) -> ModelError:
    return ModelError(
        f"{name} was saved from the class {kind}, which is not Hugging Face's, and may compute "
        "anything with these weights. Give --module FILE.py:NAME, a function that builds it. If it "
        "differs from a stock class only in its loss, name that class under architectures in "
        "--config"
    )
