"""Models that were trained towards a program, each with that program and with wrong ones."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import circuitmatch as cm
from analyses.lookalikes import TEMPLATES, lookalikes
from analyses.planted_cases import ALPHABETS, SEQUENCES, Case, is_wrong, paper_program, sample
from analyses.programs import LONGEST, random_program
from analyses.rewritings import detours
from analyses.running import Row
from circuitmatch import training
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.training.guided.layout import Layout

MODELS = Path("out") / "trained"
TURNS = (*TEMPLATES, "random", "random", "paper")
PAPER = (
    *("d4", "tomita4", "bin_majority", "unique_copy", "tomita7"),
    *("majority", "aastar", "ab_d_bc", "d12", "abcde"),
)
RECIPE = replace(training.GUIDED, steps=500, batch_size=32, max_length=LONGEST, bins=1)
TRAINING_SEQUENCES = 8_000


@dataclass(frozen=True)
class Plan:
    """What a seed trains and tests. None of it depends on a model or a verdict."""

    source: str
    program: cm.Program
    inputs: cm.Batch
    wrong: dict[str, cm.Program]
    """By kind. Each gives the program's answers, through steps that the program lacks."""


def plan(seed: int) -> Plan:
    turn, rng = TURNS[seed % len(TURNS)], random.Random(f"trained {seed}")
    source = PAPER[seed // len(TURNS) % len(PAPER)] if turn == "paper" else "random"
    for program, wrong in _candidates(turn, source, rng):
        inputs = sample(source, program, SEQUENCES, seed)
        if all(is_wrong(kind, program, x, inputs) for kind, x in wrong.items()):
            others = (x for x in detours(program, rng) if is_wrong("detour", program, x, inputs))
            detour = next(others, None)
            return Plan(source, program, inputs, wrong | ({"detour": detour} if detour else {}))
    raise AssertionError("the candidates never end")


def checkpoint(seed: int) -> Path:
    """It is trained once, with one head in each layer to spare."""
    path = MODELS / f"{seed}.pt"
    if not path.exists():
        one = plan(seed)
        program, inputs = one.program, None
        if one.source == "random" or one.source in ALPHABETS:
            inputs = sample(one.source, program, TRAINING_SEQUENCES, seed + 2**31)
        heads = 2 + max((x.site.head for x in Layout(program, LONGEST).heads), default=0)
        longest = int(inputs.lengths.max()) if inputs else LONGEST
        recipe = replace(RECIPE, heads=heads, seed=seed, max_length=longest)
        MODELS.mkdir(parents=True, exist_ok=True)
        training.train(program, recipe, "cpu", towards=program, inputs=inputs).save(path)
    return path


def objective(seed: int) -> list[Row]:
    """How well the model meets its own training objective on fresh data."""
    record, one = Checkpoint.load(checkpoint(seed)).training, plan(seed)
    towards, heads = record["towards"], Layout(one.program, LONGEST).heads
    row = {"seed": seed, "source": one.source, "steps": len(one.program.steps)}
    row |= {x: record["recipe"][x] for x in ("layers", "heads", "d_model")}
    row["shared_heads"] = sum(len(x.channels) > 1 for x in heads)
    row["accuracy"] = next(iter(record["accuracy"].values()))
    row["interchange"] = min(towards["interchange"].values(), default=None)
    return [row | {x: towards[x] for x in ("resampled", "attention", "holds")}]


def trained(seed: int) -> list[Case]:
    """The true case and the wrong ones; none if the model misses its own training objective."""
    towards = Checkpoint.load(checkpoint(seed)).training["towards"]
    if not towards["holds"]:
        return []
    one, model, truth = plan(seed), cm.load_model(checkpoint(seed), "cpu"), towards["truth"]
    used = {site for sites in truth.values() for site in sites}
    spare = [str(x) for x in model.sites_of("head") if str(x) not in used]
    true = Case(
        "true",
        "trained",
        model,
        one.program,
        one.inputs,
        one.source,
        0.0,
        truth,
        spare,
    )
    return [true, *(replace(true, kind=kind, program=x) for kind, x in one.wrong.items())]


def _candidates(
    turn: str, source: str, rng: random.Random
) -> Iterator[tuple[cm.Program, dict[str, cm.Program]]]:
    if turn in TEMPLATES:
        yield from ((run, {turn: tested}) for run, tested in lookalikes(turn, rng))
    yield (paper_program(source) if turn == "paper" else random_program(rng.getrandbits(32))), {}
