"""Looking for a counterexample: through every string in order of length, and through long ones."""

import numpy as np
from jaxtyping import Int

from circuitmatch.verification.question import BARRED, LONGEST, Question
from circuitmatch.verification.stepping import Rows, Stepper

_OVERHEAD = 1_000
"""An operation on an array costs as much as this many of its entries."""
_PER_ROW = 300
"""Looking a state up costs this many operations on it."""
_MOST_ENTRIES = 20_000_000
_AT_ONCE = 5_000_000
_WALKERS = 256


class BreadthFirst:
    """Strings that lead to one state have the same future, so only the first of them goes on."""

    def __init__(self, question: Question) -> None:
        self._question, self._stepper = question, Stepper(question)
        self._front, self._work = self._stepper.start, 0
        self._seen = {self._front[0].tobytes()}
        self._origins: list[Int[np.ndarray, "n 2"]] = []
        """For each length, the row and the token that each new state came from."""
        self.counterexample: list[str] | None = None

    @property
    def length(self) -> int:
        """Up to this length, the answers are equal on every string."""
        return len(self._origins)

    @property
    def is_closed(self) -> bool:
        """Whether every state was seen, which is a proof."""
        return not len(self._front)

    def run(self, budget: int) -> None:
        """Go on for as long as the next length fits the budget, which counts all work so far."""
        stepper, moves = self._stepper, self._question.moves
        while self.counterexample is None and not self.is_closed and self.length < LONGEST:
            pairs = np.argwhere(moves[self._front[:, 0]] != BARRED)
            cost = (stepper.size + _PER_ROW) * len(pairs) + stepper.size * _OVERHEAD
            entries = (len(self._seen) + len(pairs)) * (self._front.shape[1] + 10)
            if self._work + cost > budget or entries > _MOST_ENTRIES:
                return
            self._work += cost
            self._advance(pairs)

    def _advance(self, pairs: Int[np.ndarray, "n 2"]) -> None:
        states, origins = [], []
        for part in np.array_split(pairs, 1 + len(pairs) * self._stepper.size // _AT_ONCE):
            after, differs = self._stepper.step(self._front[part[:, 0]], part[:, 1])
            if differs.any():
                self.counterexample = self._word(*part[differs.argmax()])
                return
            fresh = self._fresh(after)
            states.append(after[fresh])
            origins.append(part[fresh])
        self._front = np.concatenate(states)
        self._origins.append(np.concatenate(origins))

    def _fresh(self, rows: Rows) -> list[int]:
        found = []
        for k, key in enumerate(rows.view(f"V{rows.shape[1] * rows.itemsize}").ravel().tolist()):
            if key not in self._seen:
                self._seen.add(key)
                found.append(k)
        return found

    def _word(self, row: int, token: int) -> list[str]:
        word = [token]
        for origins in reversed(self._origins):
            row, token = origins[row]
            word.append(token)
        return [self._question.tokens[x] for x in reversed(word)]


def long_counterexample(question: Question, budget: int, seed: int) -> list[str] | None:
    """Walk at random, each walk with frequencies of its own that change now and then.

    Half of the walks keep out of states that cannot be left, where little is still to find.
    """
    stepper, moves, rng = Stepper(question), question.moves, np.random.default_rng(seed)
    is_final = ((moves == np.arange(len(moves))[:, None]) | (moves == BARRED)).all(1)
    is_last = (moves == BARRED).all(1)
    rows, walkers = stepper.start.repeat(_WALKERS, 0), np.arange(_WALKERS)
    weights = np.zeros((_WALKERS, len(question.tokens)))
    patience = np.exp(rng.uniform(0, np.log(LONGEST), _WALKERS))
    steps: list[Int[np.ndarray, "walker"]] = []
    for _ in range(min(LONGEST, budget // (2 * stepper.size * (_WALKERS + _OVERHEAD)))):
        changing = (rng.random(_WALKERS) * patience < 1) | (not steps)
        weights[changing] = rng.normal(0, 3, weights[changing].shape)
        targets = moves[rows[:, 0]]
        scores = weights + rng.gumbel(size=weights.shape)
        scores -= 100 * is_final[targets] * (walkers % 2)[:, None]
        # A token that ends the input is tried at every length, and never kept.
        for is_wanted in (is_last[targets], ~is_last[targets]):
            is_open = (targets != BARRED) & is_wanted
            tokens = np.where(is_open, scores, -np.inf).argmax(1)
            if not is_open.any():
                continue
            after, differs = stepper.step(rows, tokens)
            if len(found := np.flatnonzero(differs & is_open.any(1))):
                return [question.tokens[x[found[0]]] for x in (*steps, tokens) if x[found[0]] >= 0]
        if not is_open.any():
            return None
        rows = np.where(is_open.any(1, keepdims=True), after, rows)
        steps.append(np.where(is_open.any(1), tokens, -1))
    return None
