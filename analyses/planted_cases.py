"""Models whose mechanism is known, each with a program that it does or does not run."""

import random
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import circuitmatch as cm
from analyses.programs import detours, near_misses, random_program, strings
from circuitmatch.compiler import CompiledModel, Disguise

EXAMPLES = Path(__file__).parent.parent / "examples"
CONTEXT = 40
SEQUENCES = 600
# Families are expanded, so two of the paper's programs get smaller alphabets.
PAPER = {"bin_majority": "", "aastar": "", "d4": "", "tomita4": "", "majority": "a..d"}
PAPER["unique_copy"] = "0..7"
NOISES = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 3e-5)
LEAST_DIFFERENCE = 0.001
"""A near miss must change this share of the answers. Below it, the inputs hardly show one."""


@dataclass(frozen=True)
class Case:
    kind: str
    """`true`; or `detour`, `near miss` or `untrained`, where the model does not run the program."""
    model: cm.Model
    program: cm.Program


@dataclass(frozen=True)
class Planted:
    source: str
    model: CompiledModel
    inputs: cm.Batch
    noise: float
    cases: tuple[Case, Case]


def planted(seed: int, sequences: int = SEQUENCES) -> Planted:
    """One true case and one negative. Every seventh seed uses a program of the paper."""
    rng = random.Random(seed)
    source = list(PAPER)[seed // 7 % len(PAPER)] if seed % 7 == 6 else "random"
    program, inputs = _program(source, seed, sequences)
    sharing = rng.random() < 0.5, rng.random() < 0.5
    disguise = Disguise(seed, True, rng.choice([1, 2, 3]), *sharing, decoys=rng.choice([1, 2]))
    model, noise = _noisiest(program, disguise, inputs.take(np.arange(min(len(inputs), 200))))
    negative = Case("untrained", model.shuffled(seed + 1), program)
    kind = rng.choices(["detour", "near miss", "untrained"], [9, 9, 2])[0]
    others = {"detour": detours, "near miss": near_misses}.get(kind, lambda *_: ())(program, rng)
    for other in others:
        ours, theirs = program.predict(inputs), other.predict(inputs)
        differs = np.mean((ours != theirs) & (np.minimum(ours, theirs) >= 0))
        if differs >= LEAST_DIFFERENCE if kind == "near miss" else _takes_detour(other, inputs):
            negative = Case(kind, model, other)
            break
    return Planted(source, model, inputs, noise, (Case("true", model, program), negative))


def _program(source: str, seed: int, sequences: int) -> tuple[cm.Program, cm.Batch]:
    if source == "random":
        program = random_program(seed)
        assert program.vocab
        return program, strings(program.vocab, sequences, seed)
    program = cm.load_program(EXAMPLES / f"{source}.crasp")
    if not PAPER[source]:
        return program, cm.tasks.get(source).sample(sequences, (1, 30), seed)
    vocab = cm.Vocab.parse(f"{PAPER[source]} <bos> <sep> <eos> <pad>")
    rng, letters, rows = random.Random(seed), vocab.tokens[:-4], []
    for _ in range(sequences):
        if source == "majority":
            rows.append(["<bos>", *rng.choices(letters, k=rng.randint(3, 30)), "<sep>"])
        else:
            word = rng.sample(letters, rng.randint(3, len(letters)))
            rows.append(["<bos>", *word, "<sep>", *word, "<eos>"])
    return replace(program, vocab=vocab, task=None), cm.Batch.from_tokens(vocab, rows)


def _noisiest(
    program: cm.Program, disguise: Disguise, batch: cm.Batch
) -> tuple[CompiledModel, float]:
    """With the most noise that leaves 99.8% of the answers."""
    wanted = program.predict(batch)
    for noise in NOISES:
        model = cm.compile(program, CONTEXT, replace(disguise, noise=noise), "cpu")
        if np.mean((model.predict(program, batch) == wanted)[wanted >= 0]) >= 0.998:
            break
    return model, noise


def _takes_detour(program: cm.Program, batch: cm.Batch) -> bool:
    """Whether each new count varies between these inputs, and so is a claim about the model."""
    trace, cells = program.run(batch), np.arange(len(batch.symbols))
    keys = batch.place * len(batch.vocab) + batch.symbols
    for name in {"X", "Y"} & trace.steps.keys():
        found, values = trace.members(name, cells)
        marks = values * (1 + sum(found.bound.values(), np.zeros_like(values)))
        totals = np.bincount(found.origin, marks, len(cells))
        if len(set(zip(keys, totals, strict=True))) == len(set(keys)):
            return False
    return True
