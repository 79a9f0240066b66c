"""How a step fails at length. A cause is given only with a measurement behind it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float

from circuitmatch.causal.metric import MIN_CASES
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.points import Points
from circuitmatch.crasp.readout import UNDEFINED
from circuitmatch.crasp.sample import Sample
from circuitmatch.explanation.diagnosis import Diagnoser, Trials
from circuitmatch.explanation.operations import edit, mixed
from circuitmatch.explanation.pairs import live
from circuitmatch.explanation.repair import Repair, step_values
from circuitmatch.explanation.scoring import whole
from circuitmatch.models import Runner
from circuitmatch.probes.linear import least_squares
from circuitmatch.report import explaining
from circuitmatch.report.accounts import Cause, CauseKind
from circuitmatch.sites import Site, Sites, names

_HELPS = 0.5
"""The share of the lost sequences that an intervention must win back to show a cause."""
_COVERS = 0.9
"""The share of the errors that must lie where a cause says they will."""
_HELD = 0.9
_UNLIKE = 1.25
_SHARPER = 4
_LEAST_ROWS = 8


def causes(diagnoser: Diagnoser, heads: Sites) -> list[Cause]:
    """`heads` are those that may hold the program's counts."""
    if diagnoser.examined is None:
        return []
    trials = diagnoser.trials(diagnoser.examined.test)
    mended = [x for x in diagnoser.blamed if x.kind == "attention"]
    found = [x for repair in mended for x in _attention(diagnoser, trials, repair)]
    found += _positions(diagnoser)
    # Where ideal attention is enough, the counts are not at fault, whatever their size.
    is_open = len(mended) < max(len(diagnoser.blamed), 1)
    return found + ([*_counts(diagnoser, heads)] if is_open else [])


def _cause(kind: CauseKind, step: str | None, sites: Sequence[Site], **figures: float) -> Cause:
    evidence = explaining.evidence(kind, step, names(sites), figures)
    return Cause(kind=kind, step=step, sites=names(sites), evidence=evidence, figures=figures)


def _attention(diagnoser: Diagnoser, trials: Trials, repair: Repair) -> Iterator[Cause]:
    """The attention that leaves the step's pattern, and whether sharpening brings it back."""
    model, prescribed = diagnoser.repairer.model, diagnoser.repairer.prescribed(repair.variable)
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
            repair.variable.steps[-1],
            [worst],
            astray_in_training=astray[worst, short],
            astray=astray[worst, long],
            before=trials.exact(),
            repaired=trials.exact(diagnoser.blamed),
            sharpened=sharper,
        )


def _positions(diagnoser: Diagnoser) -> Iterator[Cause]:
    """Whether the embeddings past the training positions look as they were drawn, and do harm."""
    model, short, site = diagnoser.repairer.model, diagnoser.short, Site("pos")
    assert diagnoser.examined
    long = diagnoser.trials(diagnoser.examined.test)
    reach = max(x.batch.place[live(x)].max() for x in (short.sample, diagnoser.repairer.short)) + 1
    batch = long.sample.batch.take(np.array([long.sample.batch.lengths.argmax()]))
    if site not in model.sites or batch.lengths[0] < reach + _LEAST_ROWS:
        return
    table = model.run(batch, read=[site], logits=False).activations[site].cpu().double().numpy()
    seen, late = table[:reach], table[reach:]

    def exact(trials: Trials, start: int, rows: Float[np.ndarray, "place d"]) -> float:
        place = trials.sample.batch.place
        cells = np.flatnonzero(place >= start)
        patch = edit(len(place), cells, rows[(place[cells] - start) % len(rows)], model.device)
        return float(whole(trials.sample, trials.scorer.right({site: patch})).mean())

    norms = [float(np.median(np.linalg.norm(x, axis=1))) for x in (seen, late)]
    is_unlike = max(norms) > _UNLIKE * min(norms) or not _is_noise(seen)
    harmed = exact(short, int(np.median(short.sample.batch.place[short.sample.answered])), late)
    mended = exact(long, reach, seen[reach // 2 :].mean(0, keepdims=True))
    is_harmful = harmed < _HELPS * short.exact() or diagnoser.won_back(long, mended) >= _HELPS
    if _is_noise(late) and is_unlike and is_harmful:
        yield _cause(
            "untrained positions",
            None,
            [site],
            first=reach,
            norm_in_training=norms[0],
            norm=norms[1],
            in_training=short.exact(),
            harmed=harmed,
            before=long.exact(),
            repaired=mended,
        )


def _is_noise(rows: Float[np.ndarray, "place d"]) -> bool:
    """Whether no direction stands out more than it does among independent Gaussian entries."""
    edge = (np.sqrt(rows.shape[0]) + np.sqrt(rows.shape[1])) * np.sqrt(np.square(rows).mean())
    return bool(np.linalg.norm(rows, 2) <= _UNLIKE * edge)


def _counts(diagnoser: Diagnoser, heads: Sites) -> Iterator[Cause]:
    """Errors that lie where a count, as the heads hold it, is outside all that training showed.

    A raw count leaves its range by growing. One that is divided by the position does so as its
    distance from a threshold shrinks.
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
    held = _held(diagnoser, heads, [x.name for x in program.steps if x.name in growing & near])

    def measured(is_outside: list[Bool[np.ndarray, "answered"]]) -> dict[str, float] | None:
        outside = np.concatenate(is_outside)
        if (wrong & outside).sum() < max(_COVERS * wrong.sum(), MIN_CASES):
            return None
        rest = wrong[~outside] if not outside.all() else ~diagnoser.short.right()
        if wrong[outside].mean() <= rest.mean():
            return None
        counts = {"outside": int(outside.sum()), "inside": len(rest)}
        return counts | {"errors_outside": wrong[outside].mean(), "errors_inside": rest.mean()}

    ranged = []
    for name in (x for x in held if not held[x][0]):
        limit = _size(short, name).max()
        if found := measured([_size(x.sample, name) > limit for x in trials]):
            figures = found | {"limit": limit, "fit": held[name][1]}
            ranged.append(_cause("count out of range", name, heads, **figures))
    yield from sorted(ranged, key=lambda x: -x.figures["errors_outside"])[:1]
    averaged = [x for x in held if held[x][0]]
    nodes = (x for y in program.expressions for x in y.walk() if isinstance(x, s.Compare))
    tests = [x for x in nodes if not x.steps.isdisjoint(averaged) and not x.free]
    if averaged:
        limit = _margin(short, tests).min()
        if found := measured([_margin(x.sample, tests) < limit for x in trials]):
            name = max(averaged, key=lambda x: (x in blamed, held[x][1]))
            yield _cause("diluted count", name, heads, **found, limit=limit, fit=held[name][1])


def _held(diagnoser: Diagnoser, heads: Sites, counts: list[str]) -> dict[str, tuple[bool, float]]:
    """The counts that a probe reads from the heads: whether divided by position, and how well."""
    short, found = diagnoser.repairer.short, dict[str, tuple[bool, float]]()
    if not heads or not counts:
        return found
    runner = Runner(diagnoser.repairer.model, short.batch, short.answers != UNDEFINED)
    outputs, cells = runner.run(heads, logits=False).activations, short.answered
    X = torch.cat([*(outputs[x].cpu() for x in heads), torch.ones(len(cells), 1)], 1).double()
    is_fitted = torch.from_numpy(short.batch.sequence[cells] % 3 > 0)
    for name in counts:
        raw, fits = torch.from_numpy(step_values(short.trace, [name], cells).toarray()), []
        for y in (raw, raw / torch.from_numpy(short.batch.place[cells, None] + 1)):
            errors = (X @ least_squares(X[is_fitted], y[is_fitted], 1e-6) - y)[~is_fitted]
            fits.append(1 - float(errors.square().mean() / y.var(0).mean().clamp(1e-12)))
        if max(fits) >= _HELD and raw.var(0).sum() > 0:
            found[name] = fits[1] > fits[0], max(fits)
    return found


def _size(sample: Sample, name: str) -> Float[np.ndarray, "answered"]:
    return abs(step_values(sample.trace, [name], sample.answered)).max(axis=1).toarray().ravel()


def _margin(sample: Sample, tests: list[s.Compare]) -> Float[np.ndarray, "answered"]:
    """How far the nearest comparison is from changing, as a share of the position."""
    points, gaps = Points.at(sample.answered), [np.ones(len(sample.answered))] * (not tests)
    for test in tests:
        lead = sample.trace.value(test.left, points) - sample.trace.value(test.right, points)
        is_equality, is_above = test.op in ("==", "!="), test.op in (">", "<=")
        gaps.append(abs(abs(lead) - 0.5) if is_equality else abs(lead + 0.5 - is_above))
    return np.min(gaps, axis=0) / (sample.batch.place[sample.answered] + 1)
