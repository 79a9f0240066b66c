"""Models whose mechanism is known, each with a program that it does or does not run."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

import circuitmatch as cm
from analyses.lookalikes import TEMPLATES, lookalikes
from analyses.programs import random_program, strings
from analyses.rewritings import detours, near_misses, rare_clauses
from analyses.step_values import informative, is_absent, matters
from circuitmatch.compiler import Disguise, needed_tokens

CONTEXT = 40
SEQUENCES = 600
REWRITINGS = {"rare clause": rare_clauses, "detour": detours, "near miss": near_misses}
KINDS = (*TEMPLATES, *REWRITINGS, "untrained")
LOOKS = ("plain", "averaged", "weighted", "where needed")
PAPER = {
    "plain": ("aastar", "unique_copy", "bin_majority", "d4", "tomita4", "majority"),
    "averaged": ("bin_majority", "d4", "majority"),
    "weighted": ("d4",),
    "where needed": ("tomita4", "bin_majority", "majority"),
}
"""For each look, the paper's programs on which it shows."""
# Families are expanded, so two of the paper's programs get smaller alphabets.
ALPHABETS = {"majority": "a..d", "unique_copy": "0..5"}
NOISES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5, 0.0)
DIFFERENCES = {"near miss": (0.001, 1.0), "rare clause": (0.001, 0.02)}
"""The share of the answers that must change. Below it, the inputs hardly show the difference."""


@dataclass(frozen=True)
class Case:
    kind: str
    """`true`, or one of `KINDS`, where the model does not run the program."""
    look: str
    """One of `LOOKS`: how the model holds its counts."""
    model: cm.Model
    program: cm.Program
    inputs: cm.Batch
    source: str
    """`random`, or the name of a program of the paper."""
    noise: float
    truth: dict[str, list[str]]
    decoys: list[str]
    """Heads that compute no step which the model uses."""

    @property
    def invented(self) -> list[str]:
        """The steps that the model lacks, where the two programs give the same answers."""
        return _invented(self.program)

    @property
    def placeable(self) -> list[str]:
        """The steps of a true case that have a site and say more than the current token."""
        steps = informative(self.program, self.inputs) if self.kind == "true" else []
        return [name for name in steps if self.truth[name]]


def planted(seed: int) -> tuple[Case, Case]:
    """A true case and a wrong one. Every pairing of kind and look comes once in 54 seeds."""
    true = true_case(seed)
    kind, rng = KINDS[seed % len(KINDS)], random.Random(f"wrong {seed}")
    if kind == "untrained":
        return true, replace(true, kind=kind, model=true.model.shuffled(seed + 1), decoys=[])
    for run, tested in _candidates(kind, true.program, rng):
        if run is true.program:
            if is_wrong(kind, run, tested, true.inputs):
                return true, replace(true, kind=kind, program=tested)
        elif is_wrong(kind, run, tested, inputs := sample("random", run, SEQUENCES, seed)):
            look = rng.choice([x for x in ("plain",) * 2 + LOOKS if shows(x, run)])
            return true, replace(_compiled(run, inputs, look, rng), kind=kind, program=tested)
    raise AssertionError("the candidates never end")


def true_case(seed: int) -> Case:
    """Half are plain. Every seventh seed uses a program of the paper."""
    rng, turn = random.Random(seed), sum(divmod(seed, len(KINDS)))
    look = "plain" if turn % 2 else LOOKS[1 + turn // 2 % 3]
    source = rng.choice(PAPER[look]) if seed % 7 == 6 else "random"
    if source == "random":
        program = next(x for x in _random_programs(rng) if shows(look, x))
    else:
        program = paper_program(source)
    inputs = sample(source, program, SEQUENCES, seed)
    return replace(_compiled(program, inputs, look, rng), source=source)


def paper_program(name: str) -> cm.Program:
    program = cm.tasks.get(name).program
    assert program
    if name not in ALPHABETS:
        return program
    vocab = cm.Vocab.parse(f"{ALPHABETS[name]} <bos> <sep> <eos> <pad>")
    return replace(program, vocab=vocab, task=None)


def sample(source: str, program: cm.Program, n: int, seed: int) -> cm.Batch:
    """Inputs of the distribution that a case with this source and program has."""
    assert program.vocab
    if source == "random":
        return strings(program.vocab, n, seed)
    if source not in ALPHABETS:
        return cm.tasks.get(source).sample(n, (1, 30), seed)
    rng, letters, rows = random.Random(seed), program.vocab.tokens[:-4], []
    for _ in range(n):
        if source == "majority":
            rows.append(["<bos>", *rng.choices(letters, k=rng.randint(3, 30)), "<sep>"])
        else:
            word = rng.sample(letters, rng.randint(3, len(letters)))
            rows.append(["<bos>", *word, "<sep>", *word, "<eos>"])
    return cm.Batch.from_tokens(program.vocab, rows)


def shows(look: str, program: cm.Program) -> bool:
    """Whether the look changes what some head of a random program's model gives."""
    assert program.vocab
    letters = set(program.vocab.tokens) - {"<bos>"}
    counts = [
        (count.far is None, letters <= at) for (_, count), at in needed_tokens(program).items()
    ]
    return {
        "plain": True,
        "averaged": any(is_prefix for is_prefix, _ in counts),
        "weighted": any(is_prefix and everywhere for is_prefix, everywhere in counts),
        "where needed": not all(everywhere for _, everywhere in counts),
    }[look]


def is_wrong(kind: str, run: cm.Program, tested: cm.Program, inputs: cm.Batch) -> bool:
    """Whether these inputs show that a model of `run` does not run `tested`."""
    ours, theirs = run.predict(inputs), tested.predict(inputs)
    if kind in DIFFERENCES:
        least, most = DIFFERENCES[kind]
        return bool(least <= np.mean((ours != theirs) & (np.minimum(ours, theirs) >= 0)) <= most)
    assert np.array_equal(ours, theirs), f"other answers:\n{run}\n{tested}"
    return all(
        matters(tested, name, inputs) and is_absent(tested, name, run, inputs)
        for name in _invented(tested)
    )


def _invented(program: cm.Program) -> list[str]:
    return [x.name for x in program.steps if x.name in ("X", "Y")]


def _random_programs(rng: random.Random) -> Iterator[cm.Program]:
    while True:
        yield random_program(rng.getrandbits(32))


def _candidates(
    kind: str, first: cm.Program, rng: random.Random
) -> Iterator[tuple[cm.Program, cm.Program]]:
    """Programs to run and to test. Rewritings start from `first`, whose model is at hand."""
    if kind in TEMPLATES:
        yield from lookalikes(kind, rng)
    yield from ((first, x) for x in REWRITINGS[kind](first, rng))
    for run in _random_programs(rng):
        yield from ((run, x) for x in REWRITINGS[kind](run, rng))


def _compiled(program: cm.Program, inputs: cm.Batch, look: str, rng: random.Random) -> Case:
    """With a random disguise, and the most noise that leaves 99.8% of the answers."""
    disguise = Disguise(
        rng.getrandbits(32),
        rotate=True,
        spread=rng.choice([1, 2, 3]),
        share_heads=rng.random() < 0.5,
        share_mlps=rng.random() < 0.5,
        decoys=rng.choice([1, 2]),
        averaged=look == "averaged",
        weighted=look == "weighted",
        where_needed=look == "where needed",
    )
    some = inputs.take(np.arange(min(len(inputs), 200)))
    wanted = program.predict(some)
    for noise in NOISES:
        model = cm.compile(program, CONTEXT, replace(disguise, noise=noise), "cpu")
        if np.mean((model.predict(program, some) == wanted)[wanted >= 0]) >= 0.998:
            break
    return Case("true", look, model, program, inputs, "random", noise, model.truth, model.decoys)
