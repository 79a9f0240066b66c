"""What `repair` returns."""

import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from torch import nn

from circuitmatch.arguments import checked
from circuitmatch.data.outputs import MANIFEST, back_up, check_apart, write_results
from circuitmatch.mending.originals import Original
from circuitmatch.models import Model
from circuitmatch.models.importers.stored import Weights
from circuitmatch.plots import remedies
from circuitmatch.plots.style import figure_of
from circuitmatch.records.mending import Mending
from circuitmatch.report import mending
from circuitmatch.report.folder import pictures
from circuitmatch.report.latex import to_latex
from circuitmatch.report.tables import to_csv
from circuitmatch.result import Alignment

WEIGHTS = "model"
"""The subfolder in which `save` puts the mended weights."""


@dataclass(frozen=True, repr=False)
class Mended:
    """What remedies made of a model. `record` has all that `repair.json` has."""

    record: Mending
    model: Model
    """The mended model. If no remedy was taken, it is the one that was given."""
    before: Alignment
    """The analysis of the model that was given, with its diagnosis."""
    after: Alignment | None
    """That of the mended model, if a remedy was taken."""
    _original: Original = field(compare=False)
    _weights: Weights = field(compare=False)

    @property
    def outcome(self) -> str:
        """`mended`, `improved`, `nothing helps`, `not needed` or `disagrees`."""
        return self.record.outcome

    @property
    def change(self) -> str | None:
        """The change to make in your code, if the remedy is one. Only `model` has it built in."""
        return self.record.taken.change if self.record.taken else None

    @cached_property
    def module(self) -> nn.Module | None:
        """A copy of your module with the mended weights, if a module was given."""
        return self._original.module(self._weights)

    @property
    def remedies(self) -> pd.DataFrame:
        """One row a remedy: what it was trained on, and its share of whole sequences by length."""
        return mending.table(self.record)

    @checked
    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each remedy's accuracy by length."""
        return remedies.plot_remedies(self.record, ax)

    @checked
    def save(self, folder: str | Path) -> Path | None:
        """Write `repair.json`, the table and the figure, the two reports, and the mended weights.

        Return the path to load those from, if the weights were changed.
        """
        folder, figure = Path(folder), figure_of(self.plot, remedies.SIZE)
        files, path = self._weight_files()
        files |= {
            "repair.json": (self.record.model_dump_json(indent=1) + "\n").encode(),
            "remedies.csv": to_csv(self.remedies),
            "remedies.tex": to_latex(mending.paper_table(self.record), "remedies"),
            **{f"remedies.{kind}": data for kind, data in pictures(figure).items()},
        }
        check_apart((folder / x for x in files), self._original.paths)
        write_results(folder, files, precious=[WEIGHTS] if self._lies_apart(folder) else [])
        self.before.save(folder / "before")
        if self.after:
            self.after.save(folder / "after")
        elif (folder / "after" / MANIFEST).is_file():
            # An earlier repair's report must not pass for this one's.
            back_up(folder / "after")
        return None if path is None else folder / WEIGHTS / path

    def _lies_apart(self, folder: Path) -> bool:
        """Return whether the model that was given lies outside the subfolder of weights."""
        own = (folder / WEIGHTS).resolve()
        return not any(x.resolve().is_relative_to(own) for x in self._original.paths)

    def _weight_files(self) -> tuple[dict[str, bytes], Path | None]:
        if self.record.taken is None or self.change:
            return {}, None
        with tempfile.TemporaryDirectory() as name:
            path = self._original.save(self._weights, Path(name)).relative_to(name)
            return {f"{WEIGHTS}/{x.name}": x.read_bytes() for x in Path(name).iterdir()}, path

    def __repr__(self) -> str:
        return f"<Mended {self.outcome}: {self.record.summary}>"
