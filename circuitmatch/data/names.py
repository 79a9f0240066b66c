"""Names of files as text. A name's bytes need not be UTF-8, and what we store must be."""

import shlex


def readable(text: str) -> str:
    """Return the text with each byte of a file name that is no UTF-8 written as `\\xe9` is."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def shell_word(text: str) -> str:
    """Return the text as one word of a command. Bytes that are no UTF-8 are as bash reads them."""
    if readable(text) == text:
        return shlex.quote(text)
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{readable(escaped)}'"
