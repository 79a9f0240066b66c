"""`analyze` and `validate`, and what they return."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from pydantic import BaseModel

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.claims import Claim
from circuitmatch.arguments import checked
from circuitmatch.crasp import Program, load_program
from circuitmatch.crasp.trace import Override
from circuitmatch.data.inputs import Sequences
from circuitmatch.diagnosis.running import Mechanism
from circuitmatch.errors import InputError
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.longer import like_the_others, read_longer
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.models.loading import Source, load_model
from circuitmatch.plots.alignment import plot_alignment
from circuitmatch.plots.circuit import plot_circuit
from circuitmatch.plots.diagnosis import plot_causes, plot_diagnosis, plot_repairs
from circuitmatch.plots.heads import plot_attention, plot_heads
from circuitmatch.plots.lengths import plot_lengths
from circuitmatch.plots.probes import plot_probes
from circuitmatch.plots.shares import plot_shares
from circuitmatch.progress import Progress, silent
from circuitmatch.records.diagnostics import EdgeRecord, ProbeRecord
from circuitmatch.records.heads import HeadRecord
from circuitmatch.records.naming import expressions, spelled_out
from circuitmatch.records.report import Contest, Report, StepRecord
from circuitmatch.records.scores import ScoreRecord, WritingRecord
from circuitmatch.records.stored import migrated, read_report
from circuitmatch.report.folder import write_folder
from circuitmatch.report.page import render_summary
from circuitmatch.report.tables import causes, repairs, shares
from circuitmatch.stages import full_report
from circuitmatch.tasks import Task


@dataclass(frozen=True, repr=False)
class Alignment:
    """How a model matches a program. `report` has all that `report.json` has."""

    report: Report
    _live: Mechanism | None = field(default=None, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        """Return the report as it is stored, so that a pickle has no model and lasts."""
        return self.report.model_dump()

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(report=Report.model_validate(migrated(stored)), _live=None)

    @classmethod
    @checked
    def load(cls, path: str | Path) -> "Alignment":
        """Read a `report.json`, or the folder that has it."""
        return cls(read_report(Path(path)))

    @property
    def _shown(self) -> Report:
        return spelled_out(self.report, self.report.parts)

    def _shown_name(self, step: str) -> str:
        return expressions(self.report.parts).get(step, step)

    @property
    def verdict(self) -> str:
        """`implements`, `partly`, `differs`, `disagrees` or `inconclusive`."""
        return self.report.verdict

    @property
    def steps(self) -> pd.DataFrame:
        """One row a step, indexed by its name."""
        return _frame(self.report.steps, StepRecord).set_index("name")

    @property
    def scores(self) -> pd.DataFrame:
        """All interchange scores. `step` and `site` are `steps` and `sites` joined by `+`."""
        return _labelled(_frame(self.report.scores, ScoreRecord))

    @property
    def contests(self) -> pd.DataFrame:
        """One row for each rival that a variable was set against."""
        return _frame(self.report.contests, Contest)

    @property
    def writing(self) -> pd.DataFrame:
        """The IIA when a linear encoder writes one step's value into its sites."""
        return _labelled(_frame(self.report.writing, WritingRecord))

    @property
    def probes(self) -> pd.DataFrame:
        """One row for each step, site and encoding, with its controls."""
        return _frame(self.report.probes, ProbeRecord)

    @property
    def wiring(self) -> pd.DataFrame:
        """Whether each step reaches the next, by path patching."""
        return _frame(self.report.wiring, EdgeRecord).drop(columns="inputs")

    @property
    def shares(self) -> pd.DataFrame:
        """Each head's share of each step that is located: a row a site, and a column a step.

        A share is a Shapley value. A column sums to 1, and a head outside the location has 0.
        `steps.shapley_margin` has half the width of each one's 95% interval.
        """
        return shares(self.report)

    @property
    def heads(self) -> pd.DataFrame:
        """What each needed head does, whatever the program says."""
        return _frame(self.report.heads, HeadRecord)

    @property
    def diagnosis(self) -> pd.DataFrame:
        """One row for each step's repair on longer inputs, with its `share` of the loss.

        The blamed ones come first.

        It is empty if the model does not fail there. `report.diagnosis` has the rest.
        """
        return repairs(self.report)

    @property
    def causes(self) -> pd.DataFrame:
        """One row for each cause of a failure at length, with its `share` and its `evidence`."""
        return causes(self.report)

    @checked
    def run(
        self,
        inputs: Sequences | None = None,
        repair: str | Iterable[str] = (),
        values: Mapping[str, Override] | None = None,
    ) -> pd.DataFrame:
        """Run the model with some steps repaired, and others set to chosen values.

        Parameters
        ----------
        inputs
            A batch, a list of sequences or a file. By default, the test split.
        repair
            Steps to make ideal, as the diagnosis does.
        values
            For each step, a constant or an array with an entry for every token of the inputs, as
            for `Program.run`. Model and program are both given them.

        Returns
        -------
        DataFrame
            A row for each scored position: `sequence`, `position`, `token`, the outputs of `model`
            and `program`, and whether it `agrees`.

        Examples
        --------
        >>> result = analyze("examples/unique_copy.pt", "examples/unique_copy.crasp")
        >>> result.run(["<bos> 7 3 5 <sep> 7 3 5"], repair="PRED").model.tolist()
        ['7', '3', '5', '<eos>']
        """
        if self._live is None:
            raise InputError(
                "a result that was loaded has no model; validate(model, program, result) gives one"
            )
        return self._live.run(inputs, [repair] if isinstance(repair, str) else repair, values or {})

    @checked
    def plot_heads(self, ax: Axes | None = None) -> Axes:
        """Plot the answers that are kept when each head is replaced by its operation."""
        return plot_heads(self._shown, ax)

    @checked
    def plot_attention(self, head: str, ax: Axes | None = None, prescribed: bool = False) -> Axes:
        """Plot a head's attention on one input, or the pattern that its step prescribes there."""
        return plot_attention(self._shown, head, ax, prescribed)

    @checked
    def plot_diagnosis(self, ax: Axes | None = None) -> Axes:
        """Plot accuracy by length, before and after the repair of the blamed steps."""
        return plot_diagnosis(self._shown, ax)

    @checked
    def plot_repairs(self, ax: Axes | None = None) -> Axes:
        """Plot what each repair wins back on longer inputs."""
        return plot_repairs(self._shown, ax)

    @checked
    def plot_causes(self, ax: Axes | None = None) -> Axes:
        """Plot each step's and each cause's share of the loss at length."""
        return plot_causes(self._shown, ax)

    @checked
    def plot_circuit(self, ax: Axes | None = None) -> Axes:
        """Plot the steps at their sites, and the paths between them."""
        return plot_circuit(self._shown, ax)

    @checked
    def plot_shares(self, step: str, ax: Axes | None = None) -> Axes:
        """Plot each head's and MLP's share of a step, by layer."""
        return plot_shares(self._shown, self._shown_name(step), ax)

    @checked
    def plot_alignment(self, ax: Axes | None = None, sites: Sequence[str] | None = None) -> Axes:
        """Plot each step's IIA at `sites`, from `scores.site`. By default, single sites."""
        return plot_alignment(self._shown, ax, sites)

    @checked
    def plot_probes(
        self, step: str | None = None, encoding: str | None = None, ax: Axes | None = None
    ) -> Axes:
        """Plot a step's probes by site. By default it is the first step, in its first encoding."""
        step = step or next((x.step for x in self.report.probes), "any step")
        return plot_probes(self._shown, self._shown_name(step), encoding, ax)

    @checked
    def plot_lengths(self, ax: Axes | None = None) -> Axes:
        """Plot agreement, and each step's IIA, by length."""
        return plot_lengths(self._shown, ax)

    @checked
    def save(self, folder: str | Path) -> None:
        """Write `report.json`, `report.html`, `hypothesis.json`, `figures/` and `tables/`."""
        write_folder(self.report, Path(folder))

    def __repr__(self) -> str:
        return f"<Alignment {self.verdict}: {self.report.summary}>"

    def _repr_html_(self) -> str:
        return render_summary(self._shown)


@checked
def analyze(
    model: Source,
    program: Program | str | Path,
    *,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    settings: Settings | None = None,
    progress: Progress = silent,
    longer: Sequences | None = None,
) -> Alignment:
    """Test whether a model runs a program, and find the sites that compute each step.

    Parameters
    ----------
    model
        Anything that `load_model` takes.
    program
        A `Program`, or the path of a `.crasp` file.
    task
        Draws the inputs. By default it is the program's task, or else the model's. With no task
        and no inputs, random strings are drawn.
    inputs
        Sequences in the place of a task: a file, a list, a table or a `Batch`.
    settings
        The seed and the sample sizes.
    progress
        Called with the name of a stage, the work done, and the work in all.
    longer
        Inputs beyond the training lengths, which a task otherwise draws. They are used for the
        diagnosis, and never for the verdict.

    Returns
    -------
    Alignment
        The verdict, with its tables and plots.

    Examples
    --------
    >>> files = "examples/bin_majority.pt", "examples/bin_majority.crasp"
    >>> brief = cm.Settings(brief=True, pairs=64, sequences=300)
    >>> cm.analyze(*files, settings=brief).verdict
    'implements'
    """
    return _analysed(model, program, None, task, inputs, longer, settings or Settings(), progress)


@checked
def validate(
    model: Source,
    program: Program | str | Path,
    hypothesis: "Claim | Alignment",
    *,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    settings: Settings | None = None,
    progress: Progress = silent,
    longer: Sequences | None = None,
) -> Alignment:
    """Test the claim that given sites compute given steps. No other site is tried.

    Parameters
    ----------
    model, program, task, inputs, settings, progress, longer
        As for `analyze`.
    hypothesis
        The sites of each step, such as `{"PRED": ["L0H0"]}`, or a JSON file of that form. The
        context of each step, and a subspace where steps share their sites, are then fitted on the
        selection split. An earlier result, its `hypothesis.json` or its `report.json` is tested
        as it stands.

    Returns
    -------
    Alignment
        What `analyze` returns. A step that the hypothesis leaves out is `untestable`.

    Examples
    --------
    >>> files = "examples/unique_copy.pt", "examples/unique_copy.crasp"
    >>> brief = cm.Settings(brief=True, pairs=64, sequences=300)
    >>> cm.validate(*files, {"PRED": ["L0H0"]}, settings=brief).steps.verdict["PRED"]
    'implemented'
    """
    claim = hypothesis.report.hypothesis if isinstance(hypothesis, Alignment) else hypothesis
    return _analysed(model, program, claim, task, inputs, longer, settings or Settings(), progress)


def _analysed(
    source: Source,
    program: Program | str | Path,
    claim: Claim | None,
    task: str | Task | None,
    inputs: Sequences | None,
    longer: Sequences | None,
    settings: Settings,
    progress: Progress,
) -> Alignment:
    program = program if isinstance(program, Program) else load_program(program)
    model = load_model(source)
    given = read_longer(model, program, task, longer, settings)
    splits = split_inputs(bind(model, program, task, inputs, settings), settings)
    given = like_the_others(given, splits)
    return Alignment(*full_report(Analysis(splits, progress, claim), given, progress))


def _frame(records: list, kind: type[BaseModel]) -> pd.DataFrame:
    return pd.DataFrame([dict(record) for record in records], columns=[*kind.model_fields])


def _labelled(frame: pd.DataFrame) -> pd.DataFrame:
    labels = {name: ["+".join(x) for x in frame[f"{name}s"]] for name in ("step", "site")}
    return pd.concat([pd.DataFrame(labels), frame], axis=1)
