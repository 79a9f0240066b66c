"""Drawing, splitting and binning the inputs on which a model and a program are compared."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from jaxtyping import Int

from circuitmatch.alignment.binding import Binding
from circuitmatch.alignment.settings import AGREES, Settings
from circuitmatch.alignment.validate.behaviour import agreement
from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.rewrite import separate_counts
from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS, SEP, Vocab, is_special
from circuitmatch.errors import InputError, ModelError
from circuitmatch.models import Model
from circuitmatch.report.records import InputsRecord
from circuitmatch.tasks import Task

_TOKENS_PER_SEQUENCE = 32
_RANDOM_LENGTHS = (1, 50)
_BIN_SEQUENCES = 96
_SMALL_LANGUAGE = 64

Lengths = tuple[int, int]


@dataclass(frozen=True)
class Inputs:
    """The search sees `select` alone. Every figure is measured on `report`, the test split."""

    select: Sample
    report: Sample
    longer: Sample | None
    probe_limit: int | None
    """If set, `longer` came from `report`, and probes see only sequences up to this many tokens."""
    bins: dict[Lengths, Sample]
    record: InputsRecord
    notes: list[str]
    written: Program
    """The program as its author wrote it. The samples have it with one count a step."""


def prepare(bound: Binding, name: str, settings: Settings, like: Inputs | None = None) -> Inputs:
    """`name` is that of the inputs' file. With `like`, the sequences and their split are its."""
    model, written, task = bound.model, bound.program, bound.task
    assert written.vocab
    if bound.batch is not None and settings.lengths:
        raise InputError("lengths are for drawing from a task; the inputs have their own")
    program = separate_counts(written)
    readout = Readout.of(
        program, model.n_logits, task.score if task and not program.classes else None
    )
    empty = Sample(program, readout, Batch.from_symbols(written.vocab, []))
    if like:
        select, report = (_answered(empty.of(x.batch)) for x in (like.select, like.report))
        longer = like.longer and empty.of(like.longer.batch)
        bins = {span: empty.of(x.batch) for span, x in like.bins.items()}
        return replace(
            like, select=select, report=report, longer=longer, bins=bins, written=written
        )
    if bound.batch is not None:
        found = _from_batch(model, empty, bound.batch, "file" if name else "batch", name, settings)
    elif task:
        found = _from_task(bound, empty, task, settings)
    else:
        batch, shape = _random_strings(model, empty, settings)
        found = _from_batch(model, empty, batch, "random", shape, settings)
    return replace(found, written=written, notes=bound.notes + found.notes)


def draw_for(bound: Binding, n: int, lengths: Lengths | None, rng: np.random.Generator) -> Batch:
    """Different sequences of the task, in the program's vocabulary."""
    vocab = bound.program.vocab
    assert vocab
    if bound.task is None:
        raise InputError(f"{bound.model.name} names no task; give --task or --inputs")
    task = bound.task.over(vocab)
    batch = task.sample(n, _lengths(bound.model, task, lengths)[0], rng)
    used = (task.vocab.tokens[symbol] for symbol in np.unique(batch.symbols))
    if missing := [token for token in used if token not in vocab]:
        raise InputError(
            f"the task {task.name} uses the token {missing[0]}, which the vocabulary "
            f"({str(vocab)[:80]}) lacks"
        )
    return batch.with_vocab(vocab).distinct()


def _lengths(model: Model, task: Task, wanted: Lengths | None) -> tuple[Lengths, int]:
    """The lengths to draw, and the greatest that fits the model's context."""
    every = task.lengths_in((1, task.max_length))
    fits = [n for n in every if task.tokens_at(n) <= model.cfg.n_ctx]
    if not fits:
        raise ModelError(f"no sequence of {task.name} fits a context of {model.cfg.n_ctx}")
    low, high = wanted or model.train_lengths or task.train_lengths
    if wanted and high > fits[-1] + task.length_step - 1:
        raise InputError(f"this model can take lengths of {task.name} up to {fits[-1]}, not {high}")
    return (low, min(high, fits[-1])), fits[-1]


def _from_task(bound: Binding, empty: Sample, task: Task, settings: Settings) -> Inputs:
    rng, task = settings.rng("inputs"), task.over(empty.batch.vocab)
    (low, high), longest = _lengths(bound.model, task, settings.lengths)

    def draw(n: int, lengths: Lengths) -> Batch:
        return draw_for(bound, n, lengths, rng)

    drawn = draw(settings.sequences, (low, high))
    select, report = _halves(empty, drawn, np.arange(len(drawn)), settings)
    middle = (low + high) // 2
    bins = {
        (low, middle): _between(report, 1, task.tokens_at(middle)),
        (middle + 1, high): _between(report, task.tokens_at(middle) + 1, task.tokens_at(high)),
    }
    beyond = [(k * high + 1, min((k + 1) * high, longest)) for k in (1, 2)]
    further = {
        x: empty.of(draw(min(_BIN_SEQUENCES, max(settings.sequences // 12, 8)), x))
        for x in beyond
        if task.lengths_in(x)
    }
    batches = [sample.batch for sample in further.values()]
    record = InputsRecord(
        source="task",
        name=task.name,
        unit="task length",
        lengths=(low, high),
        transfer_lengths=(high + 1, max(further)[1]) if further else None,
        select_sequences=len(select.batch),
        report_sequences=len(report.batch),
        split="none" if select is report else "sequences",
    )
    longer = empty.of(sum(batches[1:], batches[0])) if further else None
    return Inputs(select, report, longer, None, bins | further, record, [], empty.program)


def _from_batch(
    model: Model,
    empty: Sample,
    batch: Batch,
    source: Literal["file", "batch", "random"],
    name: str,
    settings: Settings,
) -> Inputs:
    model.check(batch)
    distinct, notes = batch.distinct_rows(), []
    select, report = _halves(empty, batch, distinct, settings)
    used = sum(len(x.batch) for x in {select, report})
    if source == "random":
        notes.append(
            f"No task or inputs were given, so uniformly random strings were drawn ({name}). "
            "The model may never have been trained on such strings; give --task or --inputs."
        )
    elif used < len(batch):
        dropped = {"repeats": len(batch) - len(distinct), "over the limit": len(distinct) - used}
        listed = " and ".join(f"{n:,} {why}" for why, n in dropped.items() if n)
        notes.append(f"Of {len(batch):,} inputs, {used:,} were used; left out were {listed}.")
    lengths = report.batch.lengths
    cuts = np.unique(np.quantile(lengths, [0.25, 0.5, 0.75, 1], method="lower")).tolist()
    starts = [int(lengths.min()), *(cut + 1 for cut in cuts[:-1])]
    bins = {span: _between(report, *span) for span in zip(starts, cuts, strict=True)}
    transfer = max(bins) if len(bins) > 1 else None
    record = InputsRecord(
        source=source,
        name=name,
        unit="tokens",
        lengths=(int(batch.lengths.min()), int(batch.lengths.max())),
        transfer_lengths=transfer,
        select_sequences=len(select.batch),
        report_sequences=len(report.batch),
        split="none" if select is report else "sequences",
    )
    longer, limit = (bins[transfer], transfer[0] - 1) if transfer else (None, None)
    return Inputs(select, report, longer, limit, bins, record, notes, empty.program)


def _halves(
    empty: Sample, batch: Batch, rows: Int[np.ndarray, "n"], settings: Settings
) -> tuple[Sample, Sample]:
    """Split these different sequences at random, so that none is on both sides. Half of a small
    language would lack most of its cases, so there both sides have it all."""
    if len(rows) < 2:
        raise InputError(
            f"too few inputs: {len(rows)} different sequences; give a few hundred, or every "
            "string of a small language"
        )
    if len(rows) < min(_SMALL_LANGUAGE, settings.sequences // 2):
        return (whole := _answered(empty.of(batch.take(rows)))), whole
    order = rows[settings.rng("split").permutation(len(rows))[: settings.sequences]]
    tokens = np.cumsum(batch.lengths[order])
    affordable = np.searchsorted(tokens, settings.sequences * _TOKENS_PER_SEQUENCE)
    order = order[: max(affordable, settings.sequences // 4)]
    select, report = (_answered(empty.of(batch.take(half))) for half in (order[::2], order[1::2]))
    return select, report


def _answered(sample: Sample) -> Sample:
    if not sample.is_scored.any():
        raise InputError("the program's score line selects no position of these inputs")
    if not len(sample.answered):
        raise InputError(
            "the program predicts no token, or several, at every scored position of these "
            "inputs; look at one with circuitmatch run --trace"
        )
    return sample


def _between(sample: Sample, shortest: int, longest: int) -> Sample:
    lengths = sample.batch.lengths
    return sample.of(
        sample.batch.take(np.flatnonzero((lengths >= shortest) & (lengths <= longest)))
    )


def for_probes(inputs: Inputs) -> tuple[Sample, Sample]:
    """The sequences on which probes are fitted and scored."""
    if inputs.probe_limit is None:
        return inputs.select, inputs.report
    select, report = (_between(x, 1, inputs.probe_limit) for x in (inputs.select, inputs.report))
    return (select, report) if len(select.batch) else (inputs.select, inputs.report)


def _random_strings(model: Model, empty: Sample, settings: Settings) -> tuple[Batch, str]:
    """Strings over Sigma, after `<bos>` if there is one, and before `<sep>` if it is tested."""
    vocab: Vocab = empty.batch.vocab
    named = {symbol.name for symbol in empty.program.literals() if is_special(symbol.name)}
    before, after = [BOS] * (BOS in vocab), [SEP] * (SEP in named)
    low, high = settings.lengths or model.train_lengths or _RANDOM_LENGTHS
    high = min(high, model.cfg.n_ctx - len(before + after))
    sigma = [token for token in vocab.tokens if not is_special(token)]
    shape = " ".join([*before, f"{low} to {high} symbols", *after])
    rng, cause = settings.rng("inputs"), "the program has no answer for most of them"

    def draw(alphabet: list[str], n: int) -> Sample:
        sizes = rng.integers(low, high + 1, n)
        words = ([alphabet[k] for k in rng.integers(len(alphabet), size=n)] for n in sizes)
        return empty.of(Batch.from_tokens(vocab, ([*before, *w, *after] for w in words)))

    def agrees(alphabet: list[str]) -> bool:
        few = draw(alphabet, _BIN_SEQUENCES)
        return len(few.answered) > 0 and agreement(model, few, settings.seed).agreement >= AGREES

    if sigma and 1 <= low <= high:
        sample = draw(sigma, settings.sequences)
        tested = {x.name for x in replace(empty.program, outputs=()).literals()}
        said = {x.name for x in empty.program.literals()} - tested
        rest = [token for token in sigma if token not in said]
        # A compiled model is right for any string.
        if 1 < len(rest) < len(sigma) and not model.labels and agrees(rest) and not agrees(sigma):
            listed = ", ".join(x for x in sigma if x in said)
            cause = f"the model differs only on those with {listed}, which may be outputs alone"
        elif 2 * len(sample.answered) > sample.is_scored.sum():
            return sample.batch, shape
    raise InputError(
        f"no task or inputs were given, and random strings ({shape}) will not do, because "
        f"{cause}; give --task or --inputs"
    )
