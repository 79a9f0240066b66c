"""`compare`, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path

import pandas as pd

from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.claims import Claim, fits
from circuitmatch.arguments import checked
from circuitmatch.comparison.duels import rank
from circuitmatch.crasp import Program, load_program
from circuitmatch.data.inputs import Sequences
from circuitmatch.data.names import readable
from circuitmatch.data.outputs import write_results
from circuitmatch.errors import InputError
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.longer import like_the_others, read_longer
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.models.loading import Source, load_model
from circuitmatch.progress import Progress, silent
from circuitmatch.records.comparison import Comparison
from circuitmatch.result import Alignment
from circuitmatch.stages import full_report
from circuitmatch.tasks import Task
from circuitmatch.tasks.registry import are_one_task, task_name


@dataclass(frozen=True, repr=False)
class Ranking:
    """Programs from best to worst. `comparison` has all that `compare.json` has."""

    comparison: Comparison
    results: dict[str, Alignment]

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            [x.model_dump(exclude={"counterexamples"}) for x in self.comparison.ranking]
        )

    @checked
    def save(self, folder: str | Path) -> None:
        """Write `compare.json`, and each program's report in a folder named for its place."""
        for place, entry in enumerate(self.comparison.ranking, 1):
            self.results[entry.program].save(Path(folder, f"{place}-{Path(entry.program).stem}"))
        text = self.comparison.model_dump_json(indent=1) + "\n"
        write_results(Path(folder), {"compare.json": text.encode()})

    def _repr_html_(self) -> str:
        duels = (f"<p>{escape(x.summary)}</p>" for x in self.comparison.duels)
        return self.table.to_html(index=False) + "".join(duels)

    def __repr__(self) -> str:
        return "\n".join([self.table.to_string(), *(x.summary for x in self.comparison.duels)])


@checked
def compare(
    model: Source,
    programs: Sequence[Program | str | Path],
    *,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    settings: Settings | None = None,
    progress: Progress = silent,
    hypothesis: Claim | None = None,
    longer: Sequences | None = None,
) -> Ranking:
    """Rank programs by how well a model runs them.

    Each program is analysed on the same inputs, and each pair is then tested where the two
    predict different things.

    Parameters
    ----------
    model, task, inputs, settings, progress, longer
        As for `analyze`.
    programs
        Two or more programs, or their paths.
    hypothesis
        As for `validate`. It is tested for the programs that have all its steps, and the others
        are searched.

    Returns
    -------
    Ranking
        Its `comparison` has the ranking and the duels, and `results` has each program's
        `Alignment`.

    Examples
    --------
    >>> brief = cm.Settings(brief=True, pairs=64, sequences=300)
    >>> programs = "examples/d2_parity.crasp", "examples/d2.crasp"
    >>> len(cm.compare("examples/d2.pt", programs, settings=brief).comparison.duels)
    1
    """
    parsed = [x if isinstance(x, Program) else load_program(x) for x in programs]
    if len(parsed) < 2:
        raise InputError("comparing takes at least two programs")
    loaded, settings = load_model(model), settings or Settings()
    vocab = next((x.vocab for x in parsed if x.vocab), None)
    parsed = [replace(x, vocab=x.vocab or vocab) for x in parsed]
    named = {name: x for x in parsed if (name := task_name(x))}
    if task is None and inputs is None and not are_one_task(named):
        raise InputError(
            f"the programs name different tasks ({', '.join(sorted(named))}); give --task"
        )
    lead = named[min(named)] if named else parsed[0]
    parsed = [replace(x, task=lead.task, language=lead.language) for x in parsed]
    bound = [bind(loaded, x, task, inputs, settings) for x in parsed]
    given = [read_longer(loaded, x, task, longer, settings) for x in parsed]
    labels = [readable(Path(x.name).name) for x in parsed]
    if len(set(labels)) < len(labels) or not all(labels):
        paths = [readable(x.name) for x in parsed]
        labels = [
            x if x and paths.count(x) == 1 else f"{x} program {n}".strip()
            for n, x in enumerate(paths, 1)
        ]
    claimed = [hypothesis is not None and fits(hypothesis, x) for x in parsed]
    if hypothesis is not None and not any(claimed):
        raise InputError("none of the programs has all the steps that the hypothesis names")
    shared = split_inputs(bound[0], settings, [x.program for x in bound[1:]])
    given = [like_the_others(x, shared) for x in given]
    analyses, results = {}, {}
    for label, binding, further, is_claimed in zip(labels, bound, given, claimed, strict=True):
        splits = shared.for_program(binding.program)
        analyses[label] = Analysis(splits, progress, hypothesis if is_claimed else None)
        results[label] = Alignment(*full_report(analyses[label], further, progress))
    progress("Setting programs against each other", 0, 1)
    comparison = rank(analyses, {label: x.report for label, x in results.items()})
    progress("Setting programs against each other", 1, 1)
    return Ranking(comparison, results)
