"""The id that a tokenizer has for a token of a program."""

from typing import Any

from circuitmatch.data.vocab import BOS, EOS, PAD, SEP


def token_id(tokenizer: Any, token: str) -> int | None:
    """Return a token's id. A word is read as inside a text, after a space, if that is one token."""
    special = {BOS: _document_start(tokenizer), EOS: "eos", SEP: "sep", PAD: "pad"}
    if token in special:
        return getattr(tokenizer, f"{special[token]}_token_id")
    encodings = (tokenizer.encode(x, add_special_tokens=False) for x in (f" {token}", token))
    return next((x[0] for x in encodings if len(x) == 1 and x[0] != tokenizer.unk_token_id), None)


def _document_start(tokenizer: Any) -> str:
    """Return which special token opens a text.

    A chat model's own `bos` may open a turn, after which it expects a role and not a text.
    """
    template = str(tokenizer.chat_template or "")
    if not template or tokenizer.bos_token_id in tokenizer.encode(""):
        return "bos"
    marks = {x: getattr(tokenizer, f"{x}_token") for x in ("bos", "eos", "pad", "unk")}
    return next((name for name, x in marks.items() if x and x not in template), "bos")
