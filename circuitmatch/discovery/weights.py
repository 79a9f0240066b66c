"""Whole-number weights, thresholds and moduli, fitted to a Boolean that the model computes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, count, islice

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import eigh
from scipy.special import expit

from circuitmatch.discovery.tuning import HELD_SUM, STANDS_OUT, TERM_GAIN

Numbers = Int[np.ndarray, "row number"]
Target = Bool[np.ndarray, "row"]
Columns = tuple[int, ...]

_ROWS = 3_000
_BEAM = 3
_NEWTON_STEPS = 14
_RIDGE = 1e-4
_FINEST = 40
"""Directions are rounded to weights up to this. Finer ones fit noise at any usual length."""
_PERIODS = 16
_MOST_SUBSETS = 3_000


@dataclass(frozen=True)
class Relation:
    """The sum of `weights` times the numbers in `columns`, set against `limit`."""

    columns: Columns
    weights: tuple[int, ...]
    op: str
    limit: int


@dataclass(frozen=True)
class _Fit:
    loss: float
    columns: Columns
    coefficients: Float[np.ndarray, "term"]
    """The first is the intercept."""


def periods(position: Int[np.ndarray, "row"], target: Target) -> list[tuple[int, int]]:
    """Return the moduli and remainders at which the target's rate differs most from the rest."""
    rows = np.bincount(position).astype(float)
    excess = np.bincount(position, target) - rows * target.mean()
    places, found = np.arange(len(rows)), []
    for modulus in range(2, len(rows) // 2 + 2):
        n, gap = (np.bincount(places % modulus, x, modulus) for x in (rows, excess))
        scores = gap**2 / (n * (1 - n / len(target))).clip(1)
        found += [(-scores[r], modulus, r) for r in np.argsort(-scores)[:3].tolist() if scores[r]]
    return [(modulus, remainder) for _, modulus, remainder in sorted(found)[:_PERIODS]]


def inequalities(numbers: Numbers, target: Target) -> Iterator[Relation]:
    """Yield the best logistic fit with two terms, with three, and so on while they help."""
    rows = np.linspace(0, len(target) - 1, min(len(target), _ROWS), dtype=int)
    spread = numbers[rows].std(0).clip(1e-9)
    Z = np.column_stack([np.ones(len(rows)), (numbers[rows] - numbers[rows].mean(0)) / spread])
    y = target[rows]
    beam = [_logistic(Z, y, ())]
    for size in count(1):
        sets = {tuple(sorted((*x.columns, k))) for x in beam for k in _promising(Z, y, x)}
        sets |= _best_pairs(Z, y) if size == 2 else set()
        fits = sorted((_logistic(Z, y, x) for x in sorted(sets)), key=lambda x: x.loss)
        if not fits or (size > 2 and fits[0].loss > TERM_GAIN * beam[0].loss):
            return
        beam = fits[:_BEAM]
        for fit in beam if size > 1 else ():
            own = list(fit.columns)
            errors, weights, limit = _rounded(
                numbers[:, own], target, fit.coefficients[1:] / spread[own]
            )
            yield Relation(fit.columns, weights, ">=", limit)
            if not errors:
                return


def equalities(numbers: Numbers, target: Target) -> Iterator[Relation]:
    """Yield weighted sums of two or three numbers that are constant on the rarer class alone."""
    rare = numbers[target == (target.mean() < 0.5)]
    varying = np.flatnonzero(rare.std(0) > 0).tolist() if len(rare) > 8 else []
    for size in (2, 3) if len(varying) > 1 else ():
        sets = np.array([*combinations(varying, size)][:_MOST_SUBSETS], int).reshape(-1, size)
        within, overall = (np.cov(x.T)[sets[:, :, None], sets[:, None]] for x in (rare, numbers))
        sizes, axes = np.linalg.eigh(within)
        normal = axes[:, :, 0]
        elsewhere = np.einsum("sa,sab,sb->s", normal, overall, normal)
        is_exact = (sizes[:, 0] < 1e-9) & (sizes[:, 1] > 1e-6) & (abs(normal).min(1) > 1e-6)
        for k in np.flatnonzero(is_exact & (elsewhere > 1e-6))[:_BEAM]:
            for weights in _roundings(normal[k]):
                if not np.ptp(sums := rare[:, sets[k]] @ weights):
                    yield Relation((*sets[k].tolist(),), (*weights.tolist(),), "==", int(sums[0]))
                    break


def held_sums(
    missed: Float[np.ndarray, "number number"], spread: Float[np.ndarray, "number number"]
) -> Iterator[dict[int, int]]:
    """Yield weighted sums of two or three numbers that a site holds, though it holds none of the
    terms.

    The matrices are covariances: of what probes miss of the numbers, and of the numbers. Outputs
    seldom fix the weights of a sum, since only a few of its values lie near the threshold.
    """
    alone, found = np.diag(missed) / np.diag(spread).clip(1e-9), list[Columns]()
    usable = np.flatnonzero(alone > HELD_SUM).tolist()
    for columns in (x for size in (2, 3) for x in combinations(usable, size)):
        rest, whole = (x[np.ix_(columns, columns)] for x in (missed, spread))
        if any({*x} < {*columns} for x in found) or np.linalg.cond(whole) > 1e8:
            continue
        shares, directions = eigh(rest, whole)
        limit = 3 * max(shares[0], 1e-8)
        if shares[0] < HELD_SUM and STANDS_OUT * shares[0] < shares[1]:
            found.append(columns)
            close = (
                x for x in _roundings(directions[:, 0]) if x @ rest @ x <= limit * x @ whole @ x
            )
            yield from (dict(zip(columns, x.tolist(), strict=True)) for x in islice(close, 1))


def _logistic(Z: Float[np.ndarray, "row column"], y: Target, columns: Columns) -> _Fit:
    X = Z[:, [0, *(k + 1 for k in columns)]]
    best = _Fit(np.inf, columns, beta := np.zeros(X.shape[1]))
    for _ in range(_NEWTON_STEPS):
        logits = X @ beta
        margins = np.where(y, logits, -logits)
        p = expit(margins)
        loss = _RIDGE / 2 * beta @ beta - np.log(p + 1e-300).sum()
        if loss > best.loss - 1e-2:
            break
        best = _Fit(loss, columns, beta)
        curvature = (X.T * (p * (1 - p))) @ X + _RIDGE * np.eye(len(beta))
        beta = beta + np.linalg.solve(curvature, X.T @ np.where(y, 1 - p, p - 1) - _RIDGE * beta)
    return best


def _promising(Z: Float[np.ndarray, "row column"], y: Target, fit: _Fit) -> list[int]:
    """Return the further columns with the greatest score statistic."""
    X = Z[:, [0, *(k + 1 for k in fit.columns)]]
    p = expit(X @ fit.coefficients)
    weighted = X.T * (weight := p * (1 - p) + 1e-6)
    rest = Z[:, 1:] - X @ np.linalg.lstsq(weighted @ X, weighted @ Z[:, 1:])[0]
    variance = weight @ rest**2
    scores = ((y - p) @ rest) ** 2 / variance.clip(1e-9) * (variance > 1e-9)
    return [k for k in np.argsort(-scores, kind="stable")[:_BEAM].tolist() if scores[k] > 0]


def _best_pairs(Z: Float[np.ndarray, "row column"], y: Target) -> set[Columns]:
    """Return the best pairs by least squares, since neither term need say much alone."""
    related, r = Z[:, 1:].T @ Z[:, 1:] / len(y), Z[:, 1:].T @ (y - y.mean())
    a, b = np.triu_indices(len(r), 1)
    apart = 1 - related[a, b] ** 2
    scores = (r[a] ** 2 + r[b] ** 2 - 2 * related[a, b] * r[a] * r[b]) / apart.clip(1e-6)
    order = np.argsort(-scores * (apart > 1e-6), kind="stable")[:_BEAM]
    return {(int(a[k]), int(b[k])) for k in order}


def _roundings(direction: Float[np.ndarray, "term"]) -> list[Int[np.ndarray, "term"]]:
    unit = direction / max(abs(direction).max(), 1e-30)
    return [np.rint(unit * top).astype(int) for top in range(1, _FINEST + 1)]


def _rounded(
    numbers: Numbers, target: Target, direction: Float[np.ndarray, "term"]
) -> tuple[int, tuple[int, ...], int]:
    """Return the errors, weights and threshold of the smallest rounding as good as any."""
    mixed = numbers @ np.random.default_rng(0).integers(2**40, size=numbers.shape[1])
    _, first, group = np.unique(mixed, return_index=True, return_inverse=True)
    points, excess = numbers[first], np.bincount(group, 2.0 * target - 1)
    found: dict[tuple[int, ...], tuple[int, int]] = {}

    def loss(weights: tuple[int, ...]) -> float:
        if weights not in found:
            sums = points @ weights
            below = np.cumsum(np.bincount(sums - sums.min(), excess))
            errors = round((~target).sum() + below.min())
            found[weights] = errors, int(sums.min() + below.argmin() + 1)
        return (found[weights][0] + 1) * (1 + sum(map(abs, weights)) / 100)

    best = min((tuple(x.tolist()) for x in _roundings(direction)), key=loss)
    moves = [sign * x for x in np.eye(len(best), dtype=int) for sign in (1, -1)]
    while loss(moved := min((tuple((best + x).tolist()) for x in moves), key=loss)) < loss(best):
        best = moved
    return found[best][0], best, found[best][1]
