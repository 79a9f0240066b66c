"""What a reader needs to repeat an analysis: what was run, its hashes, and the command."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from circuitmatch.crasp import Program, parse_program
from circuitmatch.data.batch import Batch
from circuitmatch.data.names import readable, shell_word
from circuitmatch.experiment.splits import Splits
from circuitmatch.models import Model
from circuitmatch.records.report import ModelRecord, ProgramRecord


def model_record(model: Model) -> ModelRecord:
    digest, cfg = hashlib.sha256(), model.cfg
    for weight in model.network.module.parameters():
        digest.update(weight.detach().to("cpu", torch.float32).contiguous().numpy().data)
    return ModelRecord(
        name=readable(model.name),
        layers=cfg.n_layers,
        heads=cfg.n_heads,
        d_model=cfg.d_model,
        context=cfg.n_ctx,
        device=model.device.type,
        parity=model.parity,
        assumed=[*map(readable, model.notes)],
        sha256=digest.hexdigest(),
    )


def program_record(program: Program, score: str) -> ProgramRecord:
    """Record the author's own text, unless the program has been changed since it was read."""
    parsed = parse_program(program.source, program.name) if program.source else None
    if not parsed or (parsed.steps, parsed.outputs) != (program.steps, program.outputs):
        parsed = parse_program(str(program))
    return ProgramRecord(
        name=readable(program.name),
        text=parsed.source,
        score=score,
        lines={step.name: step.line for step in parsed.steps},
        sha256=hashlib.sha256(parsed.source.encode()).hexdigest(),
    )


def inputs_hash(used: Batch) -> str:
    return hashlib.sha256(used.symbols.tobytes() + used.lengths.tobytes()).hexdigest()


def command(
    verb: str, model: Model, own: list[str], splits: Splits, settings: Mapping[str, Any]
) -> str | None:
    """Return the command that repeats a run, unless the model or the inputs came from memory.

    `own` are the verb's other arguments.
    """
    if not model.origin or splits.source == "batch":
        return None
    words = ["circuitmatch", verb, model.origin[0], *own, *model.origin[1:]]
    flag = {"task": "--task", "file": "--inputs"}.get(splits.source)
    if flag:
        words += [flag, splits.name]
    if settings["lengths"]:
        words += ["--lengths", "{}..{}".format(*settings["lengths"])]
    if settings["column"]:
        words += ["--column", settings["column"]]
    if settings["keep_empty"]:
        words.append("--keep-empty")
    for name in ("seed", "pairs", "sequences"):
        words += [f"--{name}", str(settings[name])]
    if settings["brief"]:
        words.append("--brief")
    for name in (x for x in ("add_bos", "keep_padding") if settings[x] is not None):
        words.append(f"--{'' if settings[name] else 'no-'}{name.replace('_', '-')}")
    return " ".join(map(shell_word, words))


def with_longer(command: str | None, name: str) -> str | None:
    """Add the file of longer inputs. No command repeats those that came from memory."""
    return f"{command} --longer {shell_word(name)}" if command and name else None
