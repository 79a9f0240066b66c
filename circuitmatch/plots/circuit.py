"""The circuit: placed steps by layer, and the edges that path patching tested."""

import textwrap
from dataclasses import dataclass
from math import ceil

import networkx as nx
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from circuitmatch.plots.style import COLOURS, COLUMN, GREY, caption, new_axes, plain, say
from circuitmatch.records.diagnostics import EdgeRecord
from circuitmatch.records.report import Report
from circuitmatch.sites import Site, by_layer

_MOST_ACROSS = 3
_LETTERS = 57
"""About as many fit across a column."""
_GAP = 3.5
"""Between rows of boxes, in lines of text."""
_LABELLED_EDGES = 20
_FILLS = {"implemented": "#c9ecdc", "partial": "#fbe6b4"}
_LINES = {"confirmed": ("-", "black"), "partial": ("--", COLOURS[4]), "absent": (":", COLOURS[1])}
_THROUGH = {"q": "queries", "k": "keys", "v": "values"}

_Box = tuple[tuple[str, ...], str]
"""The sites and the verdict that some steps share."""
_Height = tuple[tuple[int, int], int]
"""A site's depth, and a number of rows above it."""


@dataclass(frozen=True)
class _Node:
    steps: tuple[str, ...]
    sites: tuple[str, ...]
    verdict: str
    x: float
    y: int
    across: int
    """The boxes in its row."""

    @property
    def lines(self) -> list[str]:
        letters = _LETTERS // self.across - 4
        sites = [" + ".join(self.sites)] if len(self.sites) <= 2 else by_layer(self.sites)
        texts = [", ".join(self.steps), *sites]
        return [line for text in texts for line in textwrap.wrap(text, letters)]


def plot_circuit(report: Report, ax: Axes | None = None) -> Axes:
    """Plot the steps at their sites, with one box for those that share, above those they read."""
    ax = ax or new_axes(size(report))
    nodes = _nodes(report)
    if not nodes:
        return say(ax, "No step was placed, so there is no circuit")
    boxes, of = {}, {step: node for node in nodes for step in node.steps}
    heights = _row_heights(nodes)
    middles = np.cumsum(heights) - heights / 2
    for node in nodes:
        frame = {"boxstyle": "round,pad=0.45", "fc": _FILLS[node.verdict], "ec": GREY}
        boxes[node] = ax.text(
            node.x,
            middles[node.y],
            "\n".join(node.lines),
            ha="center",
            va="center",
            size="small",
            bbox=frame,
        )
    edges = {
        (of[x.source], of[x.target]): x for x in report.wiring if {x.source, x.target} <= of.keys()
    }
    for (start, end), edge in edges.items():
        if start == end or edge.verdict == "untestable":
            continue
        line, colour = _LINES.get(edge.verdict, ("-", "#bbbbbb"))
        # An edge that skips a row bends around it.
        bend = 0.0 if end.y - start.y <= 1 else 0.25
        arrow = FancyArrowPatch(
            (start.x, middles[start.y]),
            (end.x, middles[end.y]),
            patchA=boxes[start].get_bbox_patch(),
            patchB=boxes[end].get_bbox_patch(),
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={bend}",
            mutation_scale=8,
            ls=line,
            color=colour,
            # After the boxes, whose outlines are known only once they are drawn.
            zorder=4,
            lw=1 if len(edges) <= _LABELLED_EDGES else 0.5,
        )
        ax.add_patch(arrow)
        if end.y - start.y == 1 and len(edges) <= _LABELLED_EDGES:
            label = (
                "same head"
                if edge.score is None
                else f"{_THROUGH.get(edge.through or '', '')} {edge.score:.2f}"
            )
            between = middles[start.y] + heights[start.y] / 2
            along = (between - middles[start.y]) / (middles[end.y] - middles[start.y])
            x = start.x + along * (end.x - start.x)
            ax.text(x + 0.015, between, label, size="small", color=GREY, va="center")
    ax.set(xlim=(0, 1), ylim=(0, heights.sum()), xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    caption(
        ax,
        "Green: implemented; amber: partial. "
        "Edges: solid if confirmed, dashed if partial, dotted if absent.",
        margin=0,
    )
    return plain(ax)


def size(report: Report) -> tuple[float, float]:
    return COLUMN, 0.5 + 0.105 * max(float(_row_heights(_nodes(report)).sum()), _GAP)


def _row_heights(nodes: list[_Node]) -> Float[np.ndarray, "row"]:
    heights = np.zeros(len({node.y for node in nodes}))
    for node in nodes:
        heights[node.y] = max(heights[node.y], len(node.lines) + _GAP)
    return heights


def _nodes(report: Report) -> list[_Node]:
    together: dict[_Box, list[str]] = {}
    for step in (x for x in (*report.parts, *report.steps) if x.sites):
        sites = step.sites if set(step.sites) <= set(step.tested_at) else step.tested_at
        together.setdefault((tuple(sites), step.verdict), []).append(step.name)
    height = _heights(together, report.wiring)
    nodes = []
    y = 0
    for level in sorted(set(height.values())):
        keys = [key for key in together if height[key] == level]
        # A crowded layer takes several rows, so that the figure stays as wide as a column.
        across = ceil(len(keys) / ceil(len(keys) / _MOST_ACROSS))
        for row in (keys[k : k + across] for k in range(0, len(keys), across)):
            nodes += [
                _Node(tuple(together[key]), *key, (x + 0.5) / len(row), y, len(row))
                for x, key in enumerate(row)
            ]
            y += 1
    return nodes


def _heights(together: dict[_Box, list[str]], wiring: list[EdgeRecord]) -> dict[_Box, _Height]:
    """Return each box's middle depth, raised until the box stands above those that it reads."""
    box_of = {step: box for box, steps in together.items() for step in steps}
    graph = nx.DiGraph()
    graph.add_nodes_from(together)
    for edge in wiring:
        if edge.source in box_of and edge.target in box_of:
            graph.add_edge(box_of[edge.source], box_of[edge.target])
    # Boxes can read each other, since each may hold several steps.
    groups, heights = nx.condensation(graph), dict[_Box, _Height]()
    for group in nx.topological_sort(groups):
        read = [heights[x] for k in groups.predecessors(group) for x in groups.nodes[k]["members"]]
        for box in groups.nodes[group]["members"]:
            middle = sorted(Site.parse(x).depth for x in box[0])[len(box[0]) // 2]
            heights[box] = max([(middle, 0), *((depth, row + 1) for depth, row in read)])
    return heights
