"""`discover`: search, test, rank by alignment, and analyse the winner on fresh inputs."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from circuitmatch import tasks
from circuitmatch.alignment import Analysis, Settings
from circuitmatch.alignment.binding import Binding
from circuitmatch.alignment.inputs import draw_for
from circuitmatch.crasp import Program, load_program, parse_program
from circuitmatch.data.batch import Batch
from circuitmatch.data.inputs import Sequences
from circuitmatch.data.outputs import write_keeping, write_results
from circuitmatch.data.vocab import Vocab
from circuitmatch.discovery import rounds
from circuitmatch.discovery.observed import Clock, Observed
from circuitmatch.discovery.ranking import RANKED, Candidate, Ranking
from circuitmatch.discovery.summary import Summary, annotated, summarise
from circuitmatch.errors import InputError
from circuitmatch.explanation import read_longer
from circuitmatch.explanation.unguided import framed
from circuitmatch.models.loading import Source, load_model
from circuitmatch.progress import Progress, silent
from circuitmatch.report.provenance import command
from circuitmatch.result import Alignment, finished
from circuitmatch.tasks import Task

BUDGET = 110.0
_WHOLE_ANALYSIS = 2_000
_TABLES = 1.5
"""A brief report costs about this many times its verdict."""


@dataclass(frozen=True, repr=False)
class Discovery:
    """If `summary.fits` is false, `program` is only the nearest miss."""

    program: Program
    result: Alignment
    summary: Summary

    @property
    def verdict(self) -> str:
        return self.result.verdict

    def save(self, folder: str | Path) -> None:
        """Write `program.crasp`, `runners_up/`, `discovery.json`, and the usual report."""
        self.result.save(folder)
        others = enumerate(self.summary.candidates[1:], 2)
        texts = {f"runners_up/{place}.crasp": x.text for place, x in others}
        texts["discovery.json"] = self.summary.model_dump_json(indent=1)
        write_results(Path(folder), {x: y.encode() for x, y in texts.items()}, ["runners_up"])
        # Even one that we wrote took a search to find.
        write_keeping({Path(folder, "program.crasp"): self.program.source.encode()})

    def __repr__(self) -> str:
        return f"{self.summary.summary}\n\n{self.program.source}"


def discover(
    model: Source,
    *,
    vocab: Vocab | str | None = None,
    score: str | None = None,
    where: str | None = None,
    start: Program | str | Path | None = None,
    budget: float = BUDGET,
    task: str | Task | None = None,
    inputs: Sequences | None = None,
    settings: Settings | None = None,
    progress: Progress = silent,
    classes: Vocab | str | None = None,
    longer: Sequences | None = None,
) -> Discovery:
    """Find a short program that a model runs.

    The labels are the model's own outputs, so a task only draws inputs.

    Parameters
    ----------
    model, task, inputs, settings, progress, longer
        As for `analyze`.
    vocab
        The tokens in id order, if neither the model nor the task names them.
    classes
        The names of the logits. Where nothing names them and they cannot be the tokens, they are
        numbered.
    score
        How the output is read: `token`, `set` or `label`.
    where
        A C-RASP test for the positions to score. By default, those from `<sep>` on.
    start
        A program to mend.
    budget
        About the most seconds to spend.

    Returns
    -------
    Discovery
        The `program`, its analysis on fresh inputs as `result`, and a `summary`. If
        `summary.fits` is false, the program is only the nearest miss.

    Examples
    --------
    >>> brief = cm.Settings(brief=True, pairs=64, sequences=300)
    >>> "i % 2" in str(cm.discover("examples/aastar.pt", settings=brief).program)
    True
    """
    if not budget > 0:
        raise InputError(f"the budget must be above 0 seconds, not {budget}")
    clock, loaded, settings = Clock.of(budget), load_model(model), settings or Settings()
    start = start if isinstance(start, Program | None) else load_program(start)
    bound = framed(loaded, (vocab, classes), score, where, start, task, inputs, settings)
    further = read_longer(loaded, bound.program, None, longer, settings)
    pool, fresh, notes = _split(bound, settings)
    seen = Observed(bound.model, bound.program, pool)
    if not len(seen.cells):
        raise InputError("no position of these inputs is scored; give --where")
    scored, whole, rng = len(seen.cells), [], settings.rng("search")
    if not (where or start) and rounds.ends_with_answer(seen):
        seen, dropped = rounds.perhaps_at_sep(seen, rng, clock.share(0.2), notes)
        whole = [Candidate.of(_finished(x, bound), fit) for x, fit in dropped.items()]
    mended = start and replace(
        start,
        vocab=bound.program.vocab,
        scoring=bound.program.scoring,
        classes=bound.program.classes,
    )
    searching, ranking = clock.share(0.6), Ranking(seen, settings, progress)
    ranking.take(rounds.waves(seen, mended, rng, searching, progress), clock.share(0.75))
    out_of_time, sought, best = not searching.left, len(seen.cells) / scored, ranking.best()
    ranked = {_finished(x.program, bound): y for x, y in best.items()}
    for program, candidate in ranked.items():
        candidate.program, candidate.coverage = str(program), sought * candidate.coverage
    program = next(iter(ranked))
    candidates = [*list(ranked.values())[: RANKED - len(whole)], *whole]
    final = _affordable(
        replace(settings, lengths=None if fresh else settings.lengths, column=None),
        clock.left / (_TABLES * ranking.seconds),
    )
    if final.brief and not settings.brief:
        notes.append("The budget left time only for a brief analysis; run analyze for the rest.")
    given = None if fresh else bound.task
    analysis = Analysis(loaded, replace(program, source=""), given, fresh, final, progress)
    beyond = further and read_longer(loaded, program, given, further.batch, final)
    result = finished(analysis, beyond, progress, describe=analysis.verdict != "implements")
    summary = summarise(result.report, candidates, out_of_time, sought, seen.confidence, program)
    text = annotated(program, next(iter(best)).comments, result.report, summary)
    if isinstance(inputs, str | Path):
        result.report.inputs.source, result.report.inputs.name = "file", str(inputs)
    flags = {
        "vocab": vocab,
        "classes": classes,
        "score": score,
        "where": where,
        "from": start and start.name,
        "longer": further and further.name,
    }
    words = [x for name, y in flags.items() if y for x in (f"--{name}", str(y))]
    is_typed = (not start or Path(start.name).is_file()) and (not further or further.name)
    record = result.report.inputs
    result.report.command = (
        command("discover", loaded, words, record, asdict(settings)) if is_typed else None
    )
    result.report.notes += notes
    return Discovery(parse_program(text, program.name), result, summary)


def _affordable(settings: Settings, pairs: float) -> Settings:
    """There is time for a brief analysis of this many pairs. A whole one costs more for each."""
    if pairs >= _WHOLE_ANALYSIS:
        return settings
    size = int(np.clip(pairs, 48, 192))
    return replace(
        settings, brief=True, pairs=settings.pairs or size, sequences=settings.sequences or 3 * size
    )


def _finished(program: Program, bound: Binding) -> Program:
    """As it is written out: with the model's own ids, and the task if that is a known one."""
    return replace(
        rounds.scored_like(program, bound.program),
        vocab=bound.whole[1] if bound.whole else program.vocab,
        task=bound.task.name if bound.task and bound.task.name in tasks.names() else None,
        name="program.crasp",
    )


def _split(bound: Binding, settings: Settings) -> tuple[Batch, Batch | None, list[str]]:
    """Inputs to search on; and those kept for the last analysis, unless a task draws new ones."""
    rng, sized = settings.rng("discovery"), settings.sized(bound.model.is_large)
    batch = bound.batch or draw_for(bound, sized.sequences, sized.lengths, rng)
    batch = batch.distinct()
    order = rng.permutation(len(batch))[: 2 * sized.sequences]
    if len(batch) < 2:
        raise InputError("too few inputs: there is only one different sequence")
    few = ["There are few different inputs, so the search saw those that this report rests on."]
    if bound.batch is None:
        return batch.take(order), None, few * (len(batch) < 100)
    if len(batch) < 100:
        return batch.take(order), batch, [*bound.notes, *few]
    cut = 2 * len(order) // 3
    return batch.take(order[:cut]), batch.take(order[cut:]), [*bound.notes]
