"""What each head does: the answers that its operation keeps, and its attention on one input."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitmatch.errors import InputError
from circuitmatch.plots.style import (
    COLOURS,
    COLUMN,
    GREY,
    legend,
    new_axes,
    plain,
    room,
    say,
    title,
)
from circuitmatch.records.heads import NOT_DESCRIBED
from circuitmatch.records.report import Report


def size(report: Report) -> tuple[float, float]:
    return COLUMN, 1.1 + 0.42 * max(len(report.heads), 1)


def plot_heads(report: Report, ax: Axes | None = None) -> Axes:
    """Plot the whole sequences that keep their answers with each head replaced, and the control."""
    ax, heads = ax or new_axes(size(report)), report.heads
    if not heads:
        return say(ax, "No head was described")
    rows, kept = np.arange(len(heads)), [x.kept for x in heads]
    errors = np.abs(np.array([x.interval for x in heads]).T - kept)
    ax.barh(rows, kept, 0.25, xerr=errors, color=COLOURS[0], label="with its operation")
    ax.barh(rows + 0.25, [x.control for x in heads], 0.25, color="#bbbbbb", label="with its mean")
    restored = [max(x.restored, 0) for x in heads]
    ax.plot(restored, rows, "D", color=COLOURS[4], label="share of its effect", clip_on=False)
    letters = int(19 * (room(ax)[0] - 0.5))
    for row, head in zip(rows, heads, strict=True):
        is_partly_described = head.carries == NOT_DESCRIBED != head.reads
        words = f"reads {head.reads}" if is_partly_described else head.operation
        if head.reads == NOT_DESCRIBED and head.closest:
            words += f"; the bar is for {head.closest}"
        shortened = textwrap.shorten(words, letters, placeholder=" …")
        ax.text(0.01, row - 0.17, shortened, size="small", va="bottom", in_layout=False)
    ax.set_yticks(rows, [x.site for x in heads])
    ax.set(xlim=(0, 1.02), ylim=(len(heads) - 0.5, -0.6))
    ax.set_xlabel(f"Sequences that keep their answers (of {heads[0].sequences})")
    ax.spines[["top", "right"]].set_visible(False)
    legend(ax, 2)
    return plain(ax)


def plot_attention(
    report: Report, head: str, ax: Axes | None = None, prescribed: bool = False
) -> Axes:
    """Plot a head's attention on one real input, or the pattern that is prescribed for it there."""
    pictures = {x.site: x for x in report.attention_pictures}
    if str(head) not in pictures:
        listed = ", ".join(pictures) or "none"
        raise InputError(f"the report has no picture of {head}; those that it has: {listed}")
    ax, picture = ax or new_axes((COLUMN, COLUMN)), pictures[str(head)]
    rows, n = picture.prescribed if prescribed else picture.attention, len(picture.tokens)
    if rows is None:
        return say(ax, "No step or operation\nprescribes a pattern")
    table = np.full((n, n), np.nan)
    for k, row in enumerate(rows):
        table[k, : len(row)] = row
    # Even attention over many positions would be invisible on a linear scale.
    ax.imshow(np.sqrt(table), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    pad = _write_tokens(ax, [x[:10] for x in picture.tokens])
    ax.set_facecolor("#ececec")
    ax.spines[:].set_visible(False)
    ax.set_xlabel("Key (darker is more, by the square root)", color=GREY, labelpad=pad)
    ax.set_ylabel("Query", color=GREY, labelpad=pad)
    source = f"What {picture.step} prescribes" if picture.step else "Its operation's pattern"
    title(ax, source if prescribed else f"Attention of {head}", 0)
    return plain(ax)


def _write_tokens(ax: Axes, tokens: list[str]) -> float:
    """Write the tokens along both axes, and return about how many points they take.

    Ticks would take several times as long to draw, and a report has such a figure for each head.
    """
    size = min(7, 160 / len(tokens))
    ax.set(xticks=[], yticks=[])
    below, beside = ax.get_xaxis_transform(), ax.get_yaxis_transform()
    for place, token in enumerate(tokens):
        ax.text(
            place, -0.015, token, transform=below, size=size, ha="center", va="top", rotation=90
        )
        ax.text(-0.015, place, token, transform=beside, size=size, ha="right", va="center")
    return 8 + 0.7 * size * max(map(len, tokens))


def with_pattern(report: Report, head: str) -> Figure:
    """Draw a head's attention beside its prescribed pattern, each as wide as a column.

    Its layout is fixed, since measuring so many labels would be most of the cost.
    """
    figure = Figure((2 * COLUMN, COLUMN))
    for left, prescribed in ((0.11, False), (0.61, True)):
        plot_attention(report, head, figure.add_axes((left, 0.21, 0.35, 0.7)), prescribed)
    return figure
