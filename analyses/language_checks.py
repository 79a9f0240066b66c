"""Running a written program beside its automaton, with no help from the verifier."""

import math
from itertools import product

import numpy as np

import circuitmatch as cm
from circuitmatch.crasp.readout import Readout
from circuitmatch.languages.drawing import Walker
from circuitmatch.languages.programs import outputs_of

_SHORT_STRINGS = 5_000
_LONG_STRINGS, _LONGEST = 60, 1_000


def every_string(alphabet: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return all strings of one length. Their prefixes are all the shorter ones."""
    length = int(math.log(_SHORT_STRINGS, max(len(alphabet), 2)))
    return list(product(alphabet, repeat=length))


def mistakes(found: cm.Decision, seed: int = 0) -> int:
    """Count the wrong prefixes of all short strings, and of long members and near misses."""
    assert found.program
    automaton, readout = found.language.automaton, Readout.of(found.program)
    walker, rng = Walker(automaton), np.random.default_rng(seed)
    long = (walker.draw(rng, n) for n in rng.integers(100, _LONGEST, _LONG_STRINGS).tolist())
    words = [*every_string(automaton.alphabet), *long]
    trace = found.program.run(cm.Batch.from_tokens(readout.vocab, [["<bos>", *x] for x in words]))
    states = np.concatenate([automaton.states(x) for x in words])
    outputs = outputs_of(automaton, found.predict)
    if found.predict == "accept":
        return int(
            (trace[found.program.steps[-1].name] != np.isin(states, [*outputs["true"]])).sum()
        )
    given = readout.predictions(trace, np.arange(len(states))).toarray()
    wanted = np.zeros_like(given)
    for name, holding in outputs.items():
        wanted[:, readout.names.ids[readout.names.symbols[name]]] = np.isin(states, [*holding])
    return int((given != wanted).any(1).sum())
