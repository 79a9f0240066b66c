"""How a step fails at length. A cause is given only with a measurement behind it."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
import torch
from jaxtyping import Float

from circuitmatch.causal.metric import MIN_CASES
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.explanation.diagnosis import Diagnoser, Trials
from circuitmatch.explanation.encoding import step_values
from circuitmatch.explanation.operations import edit, mixed
from circuitmatch.explanation.repair import Repair
from circuitmatch.explanation.scoring import accuracy, whole
from circuitmatch.models import Runner
from circuitmatch.probes.linear import least_squares
from circuitmatch.report import explaining
from circuitmatch.report.accounts import Accuracy, Cause, CauseKind, RepairKind
from circuitmatch.sites import Site, Sites, names, site_set

_HELPS = 0.5
"""The share of the errors that a cause must account for."""
_LIKELIER = 3
"""Errors must be this many times likelier where a cause says that they will be."""
_HELD = 0.9
_UNLIKE = 1.25
_SHARPER = 4
_LEAST_ROWS = 8


def causes(diagnoser: Diagnoser, heads: Sites) -> list[Cause]:
    """`heads` are those that may hold the program's counts."""
    if diagnoser.examined is None:
        return []
    trials = diagnoser.trials(diagnoser.examined.test)
    found = [x for repair in diagnoser.blamed for x in _attention(diagnoser, trials, repair)]
    # Where ideal attention mends a count, its size is not at fault.
    is_open = len(found) < max(len(diagnoser.blamed), 1)
    return [*found, *(_counts(diagnoser, heads) if is_open else ()), *_positions(diagnoser)]


def _cause(kind: CauseKind, step: str | None, sites: Sequence[Site], **figures: float) -> Cause:
    evidence = explaining.evidence(kind, step, names(sites), figures)
    return Cause(kind=kind, step=step, sites=names(sites), evidence=evidence, figures=figures)


def _attention(diagnoser: Diagnoser, trials: Trials, repair: Repair) -> Iterator[Cause]:
    """The attention that leaves the step's pattern, and whether sharpening brings it back."""
    model, every = diagnoser.repairer.model, diagnoser.repairer.prescribed(repair.variable)
    heads = site_set(x.owner for x in repair.sites if x.owner in every and model.values_of(x.owner))
    if not heads:
        return
    prescribed = {x: every[x] for x in heads}
    ideal_attention = Repair(repair.variable, "attention", heads)
    repaired = trials.exact(tuple(ideal_attention if x == repair else x for x in diagnoser.blamed))
    without = trials.exact(tuple(x for x in diagnoser.blamed if x != repair))
    if repaired - without < _HELPS * (trials.exact(diagnoser.blamed) - without):
        return
    astray, sharpened = {}, {}
    for head, own in prescribed.items():
        for sample in (diagnoser.short.sample, trials.sample):
            pairs, ideal = own.ideal(sample)
            attention = pairs.attention(model, (head,))[head]
            astray[head, sample] = 1 - pairs.overlap(attention, ideal)
        sharp = pairs.normalised(attention**_SHARPER)
        outputs = mixed(pairs, sharp, trials.scorer.runner.values(head))
        sharpened[head] = edit(len(trials.sample.answers), pairs.cells, outputs, model.device)
    short, long = diagnoser.short.sample, trials.sample
    worst = max(prescribed, key=lambda x: astray[x, long] - astray[x, short])
    if astray[worst, long] > astray[worst, short]:
        sharper = float(whole(long, trials.scorer.right(sharpened)).mean())
        yield _cause(
            "attention",
            diagnoser.repairer.step(repair),
            [worst],
            astray_in_training=astray[worst, short],
            astray=astray[worst, long],
            before=trials.exact(),
            repaired=repaired,
            sharpened=sharper,
        )


def _positions(diagnoser: Diagnoser) -> Iterator[Cause]:
    """Whether the embeddings past the training positions look as they were drawn, and do harm."""
    model, short, site = diagnoser.repairer.model, diagnoser.short, Site("pos")
    assert diagnoser.examined
    long = diagnoser.trials(diagnoser.examined.test)
    reach = max(x.batch.place[x.live].max() for x in (short.sample, diagnoser.repairer.short)) + 1
    batch = long.sample.batch.take(np.array([long.sample.batch.lengths.argmax()]))
    if site not in model.sites or batch.lengths[0] < reach + _LEAST_ROWS:
        return
    table = model.run(batch, read=[site], logits=False).activations[site].cpu().double().numpy()
    seen, late = table[:reach], table[reach:]

    def right(trials: Trials, start: int, rows: Float[np.ndarray, "place d"]) -> Accuracy:
        place = trials.sample.batch.place
        cells = np.flatnonzero(place >= start)
        patch = edit(len(place), cells, rows[(place[cells] - start) % len(rows)], model.device)
        return accuracy(trials.sample, trials.scorer.right({site: patch}), (0, 0))

    if not _is_noise(late):
        return
    norms = [float(np.median(np.linalg.norm(x, axis=1))) for x in (seen, late)]
    start = int(np.median(short.sample.batch.place[short.sample.answered]))
    harmed, control = (right(short, start, x) for x in (late, seen[::-1]))
    # Trained embeddings can look like noise too. They must then be seen to do less harm.
    is_unlike = max(norms) > _UNLIKE * min(norms) or not _is_noise(seen)
    if harmed.interval[1] < (short.exact() if is_unlike else control.exact_match):
        yield _cause(
            "untrained positions",
            None,
            [site],
            first=reach,
            norm_in_training=norms[0],
            norm=norms[1],
            in_training=short.exact(),
            harmed=harmed.exact_match,
            control=control.exact_match,
            before=long.exact(),
            repaired=right(long, reach, seen[reach // 2 :].mean(0, keepdims=True)).exact_match,
        )


def _is_noise(rows: Float[np.ndarray, "place d"]) -> bool:
    """Whether no direction stands out more than it does among independent Gaussian entries."""
    edge = (np.sqrt(rows.shape[0]) + np.sqrt(rows.shape[1])) * np.sqrt(np.square(rows).mean())
    return bool(np.linalg.norm(rows, 2) <= _UNLIKE * edge)


def _counts(diagnoser: Diagnoser, heads: Sites) -> Iterator[Cause]:
    """A count at a size that training never showed.

    It may grow too large. Or, divided by the position, it may come too near a threshold, and the
    errors must then lie where it does.
    """
    short, program = diagnoser.repairer.short, diagnoser.repairer.short.program
    trials = [diagnoser.trials(x.whole) for x in diagnoser.longer.ranges]
    wrong = np.concatenate([~x.right() for x in trials])
    blamed = [x for y in diagnoser.blamed for x in y.variable.steps]
    near = {x for y in blamed for x in (y, *program.ancestors[y])} or set(program.ancestors)
    growing = {
        x.name
        for x in program.steps
        if not x.is_boolean and len(x.indices) < 2
        if any(isinstance(y.expr, s.Count) and y.expr.far is None for y in program.lineage(x.name))
    }
    counts = [x.name for x in program.steps if x.name in growing & near]
    # A head does not read its own output, so the terms of a sum that it holds cannot overload it.
    failing = {x for y in diagnoser.blamed for x in y.variable.location.sites if x.kind == "head"}
    held_there = (x for x in diagnoser.repairer.variables if {*x.location.sites} <= failing)
    terms = {x for y in held_there for x in y.steps} - {*blamed}
    plain = [x for x in reversed(counts) if not program.step(x).indices and x not in terms]
    for some in (*([x] for x in plain), *[plain] * (len(plain) > 1)):
        kinds: list[RepairKind] = ["copied", "written"]
        if found := next(filter(None, (_clipped(diagnoser, some, x) for x in kinds)), None):
            yield _cause("count out of range", some[0], heads, **found)
            break
    held = _held(diagnoser, heads, counts)
    averaged = [x for x in held if held[x][0]]
    tests = [
        (name, x)
        for name, expr in zip_longest(program.ancestors, program.expressions)
        for x in expr.walk()
        if isinstance(x, s.Compare) and not x.steps.isdisjoint(averaged) and not x.free
    ]
    limits = _margins(short, tests).min(1, keepdims=True, initial=np.inf)
    outside = np.concatenate([(_margins(x.sample, tests) < limits).any(0) for x in trials])
    rest = wrong[~outside] if not outside.all() else ~diagnoser.short.right()
    if (wrong & outside).sum() < max(_HELPS * wrong.sum(), MIN_CASES):
        return
    if wrong[outside].mean() > _LIKELIER * rest.mean():
        compared = [x for x in averaged if any(x in y.steps for _, y in tests)]
        name = max(compared, key=lambda x: (x in blamed, held[x][1]))
        errors = {"errors_outside": wrong[outside].mean(), "errors_inside": rest.mean()}
        sizes = {"outside": int(outside.sum()), "inside": len(rest)}
        yield _cause("diluted count", name, heads, **errors, **sizes, fit=held[name][1])


def _clipped(diagnoser: Diagnoser, counts: list[str], kind: RepairKind) -> dict[str, float] | None:
    """Whether the model follows the program again when both have these counts cut to the range of
    training. The control writes their true values in the same way."""
    repairer, short = diagnoser.repairer, diagnoser.repairer.short
    assert diagnoser.examined
    trials = diagnoser.trials(sample := diagnoser.examined.test)
    own = [x for x in repairer.variables if not {*counts}.isdisjoint(x.steps)]
    repairs = tuple(repairer.writing(x, kind) for x in own if repairer.can_write(x))
    seen = {x: short.trace[x][short.needs([x])] for x in counts if short.needs([x]).any()}
    if not repairs or all(
        np.ptp(np.append(x, sample.trace[k])) == np.ptp(x) for k, x in seen.items()
    ):
        return None
    trace = sample.trace.override(
        {k: sample.trace[k].clip(x.min(), x.max()) for k, x in seen.items()}
    )
    (given,) = trials.scorer.run([repairer.patch(trials.scorer.runner, sample, repairs, trace)])
    wanted = sample.readout.answers_at(trace, sample.answered)
    clipped, control = float(whole(sample, given.answers == wanted).mean()), trials.exact(repairs)
    gain = diagnoser.won_back(trials, clipped)
    if min(gain, gain - diagnoser.won_back(trials, control)) < _HELPS:
        return None
    own_range = seen.get(counts[0], np.zeros(1))
    return {"low": own_range.min(), "high": own_range.max(), "clipped": clipped, "control": control}


def _held(diagnoser: Diagnoser, heads: Sites, counts: list[str]) -> dict[str, tuple[bool, float]]:
    """The counts that the heads still hold at length: whether divided by the position, and the R²
    there of a probe that was fitted at the training lengths."""
    assert diagnoser.examined
    samples, found = (diagnoser.repairer.short, diagnoser.examined.test), {}

    def outputs(sample: Sample) -> Float[torch.Tensor, "answered d"]:
        runner = Runner(diagnoser.repairer.model, sample.batch, sample.answers != UNDEFINED)
        read = runner.run(heads, logits=False).activations
        ones = torch.ones(len(sample.answered), 1)
        return torch.cat([*(read[x].cpu() for x in heads), ones], 1).double()

    def target(sample: Sample, name: str, is_averaged: bool) -> Float[torch.Tensor, "answered k"]:
        raw = step_values(sample.trace, [name], sample.answered).toarray()
        return torch.from_numpy(
            raw / (sample.batch.place[sample.answered, None] + 1) ** is_averaged
        )

    if not heads or not counts:
        return {}
    short, long = map(outputs, samples)
    for name in counts:
        fits = []
        for is_averaged in (False, True):
            seen, wanted = (target(x, name, is_averaged) for x in samples)
            errors = long @ least_squares(short, seen, 1e-5) - wanted
            fits.append(1 - float(errors.square().mean() / wanted.var(0).mean().clamp(1e-12)))
        if max(fits) >= _HELD and seen.var(0).sum() > 0:
            found[name] = fits[1] > fits[0], max(fits)
    return found


def _margins(
    sample: Sample, tests: list[tuple[str | None, s.Compare]]
) -> Float[np.ndarray, "test answered"]:
    """How far each comparison is from changing, as a share of the position, where its step is
    needed."""
    cells = sample.answered
    points, gaps = Points.at(cells), np.zeros((len(tests), len(cells)))
    for k, (name, test) in enumerate(tests):
        lead = sample.trace.value(test.left, points) - sample.trace.value(test.right, points)
        is_equality, is_above = test.op in ("==", "!="), test.op in (">", "<=")
        gaps[k] = abs(abs(lead) - 0.5) if is_equality else abs(lead + 0.5 - is_above)
        gaps[k, ~sample.needs([name])[cells] if name else []] = np.inf
    return gaps / (sample.batch.place[cells] + 1)
