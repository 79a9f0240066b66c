"""Letters that the font of a figure lacks, as a step's name or a token may have."""

from functools import cache

from matplotlib import font_manager
from matplotlib.text import Text


def drawable(text: str) -> str:
    """Return the text with a code point in place of each letter that no installed font has."""
    return "".join(x if x.isascii() or _family_with(x) else f"[U+{ord(x):04X}]" for x in text)


def add_fonts(text: Text) -> None:
    """Let a text fall back on installed fonts for the letters that its own lacks."""
    if text.get_text().isascii():
        return
    own = font_manager.get_font(font_manager.findfont(text.get_fontproperties()))
    lacking = (x for x in text.get_text() if not x.isascii() and not own.get_char_index(ord(x)))
    if others := sorted({family for x in lacking if (family := _family_with(x))}):
        text.set_fontfamily([*text.get_fontfamily(), *others])


@cache
def _family_with(letter: str) -> str | None:
    for family, path in _regular_fonts().items():
        if font_manager.get_font(path).get_char_index(ord(letter)):
            return family
    return None


@cache
def _regular_fonts() -> dict[str, str]:
    """Return the file of each family. The Last Resort font has a mere box for every letter."""
    entries = (x for x in font_manager.fontManager.ttflist if not x.name.startswith("Last Resort"))
    families = sorted({x.name for x in entries if (x.style, x.weight) == ("normal", 400)})
    return {x: font_manager.findfont(font_manager.FontProperties(family=[x])) for x in families}
