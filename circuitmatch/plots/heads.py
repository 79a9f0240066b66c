"""What each head does: the answers that its operation keeps, and its attention on one input."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from circuitmatch.errors import InputError
from circuitmatch.plots.style import COLOURS, GREY, new_axes, plain, say
from circuitmatch.records.heads import NOT_DESCRIBED
from circuitmatch.records.report import Report


def size(report: Report) -> tuple[float, float]:
    return 8.5, 1.3 + 0.5 * max(len(report.heads), 1)


def plot_heads(report: Report, ax: Axes | None = None) -> Axes:
    """Plot the whole sequences that keep their answers with each head replaced, and the control."""
    ax, heads = ax or new_axes(size(report)), report.heads
    if not heads:
        return say(ax, "No head was described")
    rows, kept = np.arange(len(heads)), [x.kept for x in heads]
    errors = np.abs(np.array([x.interval for x in heads]).T - kept)
    ax.barh(rows - 0.18, kept, 0.36, xerr=errors, color=COLOURS[0], label="with its operation")
    ax.barh(rows + 0.18, [x.control for x in heads], 0.36, color="#bbbbbb", label="with its mean")
    restored = [max(x.restored, 0) for x in heads]
    ax.plot(
        restored,
        rows - 0.18,
        "D",
        ms=5,
        color=COLOURS[4],
        label="share of its effect",
        zorder=3,
        clip_on=False,
    )
    labels = (
        f"reads {x.reads}" if x.carries == NOT_DESCRIBED != x.reads else x.operation for x in heads
    )
    texts = (
        textwrap.wrap(f"{x.site}: {y}", 48, max_lines=2) for x, y in zip(heads, labels, strict=True)
    )
    ax.set_yticks(rows, ["\n".join(x) for x in texts], fontsize=8)
    ax.set(xlim=(0, 1.02), ylim=(len(heads) - 0.5, -0.5))
    ax.set_xlabel(f"Whole sequences that keep their answers (of {heads[0].sequences})")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=8)
    return plain(ax)


def plot_attention(
    report: Report, head: str, ax: Axes | None = None, prescribed: bool = False
) -> Axes:
    """Plot a head's attention on one real input, or the pattern that is prescribed for it there."""
    pictures = {x.site: x for x in report.attention_pictures}
    if str(head) not in pictures:
        listed = ", ".join(pictures) or "none"
        raise InputError(f"the report has no picture of {head}; those that it has: {listed}")
    ax, picture = ax or new_axes((4.6, 4.6)), pictures[str(head)]
    rows, n = picture.prescribed if prescribed else picture.attention, len(picture.tokens)
    if rows is None:
        return say(ax, "No step or operation prescribes a pattern")
    table = np.full((n, n), np.nan)
    for k, row in enumerate(rows):
        table[k, : len(row)] = row
    # Even attention over many positions would be invisible on a linear scale.
    ax.imshow(np.sqrt(table), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    pad = _write_tokens(ax, [x[:10] for x in picture.tokens])
    ax.set_facecolor("#ececec")
    ax.spines[:].set_visible(False)
    ax.set_xlabel("Key (darker is more, by the square root)", color=GREY, size=8, labelpad=pad)
    ax.set_ylabel("Query", color=GREY, size=8, labelpad=pad)
    source = f"What {picture.step} prescribes" if picture.step else "Its operation's pattern"
    ax.set_title(source if prescribed else f"Attention of {head}", loc="left", size=10)
    return plain(ax)


def _write_tokens(ax: Axes, tokens: list[str]) -> float:
    """Write the tokens along both axes, and return about how many points they take.

    Ticks would take several times as long to draw, and a report has such a figure for each head.
    """
    size = min(8, 190 / len(tokens))
    ax.set(xticks=[], yticks=[])
    below, beside = ax.get_xaxis_transform(), ax.get_yaxis_transform()
    for place, token in enumerate(tokens):
        ax.text(
            place, -0.015, token, transform=below, size=size, ha="center", va="top", rotation=90
        )
        ax.text(-0.015, place, token, transform=beside, size=size, ha="right", va="center")
    return 8 + 0.7 * size * max(map(len, tokens))


def side_by_side(report: Report, head: str) -> Figure:
    """Draw a head's attention beside its prescribed pattern.

    Its layout is fixed, since measuring so many labels would be most of the cost.
    """
    figure = Figure((8.6, 4.3))
    for left, prescribed in ((0.09, False), (0.58, True)):
        plot_attention(report, head, figure.add_axes((left, 0.17, 0.38, 0.76)), prescribed)
    return figure
