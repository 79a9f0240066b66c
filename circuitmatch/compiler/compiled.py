"""`compile`, and the model that it returns."""

from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
from jaxtyping import Float

from circuitmatch import tasks
from circuitmatch.arguments import checked
from circuitmatch.compiler.circuit import Circuit
from circuitmatch.compiler.layout import Disguise, Layer, arrange
from circuitmatch.compiler.lowering import expanded_size, lower
from circuitmatch.compiler.weights import Blueprint
from circuitmatch.crasp import Program, load_program
from circuitmatch.crasp.readout import Readout
from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS, Vocab
from circuitmatch.errors import InputError, ProgramError, suggest
from circuitmatch.models import Model, load_model
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.sites import Site, names, site_set
from circuitmatch.tasks.registry import task_name

CONTEXT = 320
MAX_CONTEXT = 4_096
MAX_WIDTH = 4_096
MAX_PARAMETERS = 150_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class CompiledModel(Model):
    """A model that `compile` built, with the sites of its steps."""

    truth: dict[str, list[str]]
    """For each step, the heads that do its counting and the MLPs that do the rest."""
    decoys: list[str]
    checkpoint: Checkpoint = field(repr=False)
    _readers: dict[str, tuple[np.ndarray, np.ndarray]] = field(repr=False)

    @checked
    def save(self, path: str | Path) -> None:
        """Write it as a checkpoint."""
        self.checkpoint.save(path)

    def read(self, batch: Batch, step: str) -> Float[np.ndarray, "cell member"]:
        """Return a step as the final residual stream holds it. Members are in vocabulary order."""
        if step not in self._readers:
            raise InputError(f"the program has no step {step}{suggest(step, self._readers)}")
        last, (weights, bias) = self.sites[-1], self._readers[step]
        stream = self.run(batch, read=[last], logits=False).activations[last]
        return stream.cpu().numpy() @ weights + bias


@checked
def compile(
    program: Program | str | Path,
    context: int = CONTEXT,
    disguise: Disguise | None = None,
    device: str = "auto",
) -> CompiledModel:
    """Build a transformer that computes a program exactly.

    Parameters
    ----------
    program
        A `Program`, or its path. With no vocabulary or task, its tokens are those that it names,
        and `<bos>`. If the vocabulary has `<bos>`, each input must start with it.
    context
        The model is exact on inputs of up to this many tokens.
    disguise
        Ways to make the model harder to read.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.

    Returns
    -------
    CompiledModel
        A `Model` whose `truth` has each step's sites.

    Examples
    --------
    >>> cm.compile(cm.load_program("examples/d2.crasp"), 32).truth["DEPTH"]
    ['L0MLP']
    """
    program = program if isinstance(program, Program) else load_program(program)
    vocab, disguise = _vocab(program), disguise or Disguise()
    program = program.with_vocab(vocab)
    if not 2 <= context <= MAX_CONTEXT:
        raise InputError(f"the context must be from 2 to {MAX_CONTEXT:,} tokens, not {context}")
    _check_size(program, "a width of about", expanded_size(program), MAX_WIDTH)
    last = program.steps[-1]
    is_label = program.scoring is not None and program.scoring.mode == "label"
    predicts = program.outputs or (len(last.indices) == 1 if last.is_boolean else program.classes)
    outputs = Readout.of(program).outputs if predicts and not is_label else ()
    circuit = lower(program, outputs, context, disguise)
    layers = arrange(circuit, disguise)
    blueprint = Blueprint(circuit, layers, vocab, context)
    _check_size(program, "a width of", len(blueprint.dims), MAX_WIDTH)
    _check_size(program, "a parameter count of", blueprint.parameters, MAX_PARAMETERS)
    named = dict(zip(vocab.ids, vocab.tokens, strict=True))
    checkpoint = Checkpoint(
        config=blueprint.config,
        weights=blueprint.weights(disguise),
        vocab=[named.get(k, f"<unused{k}>") for k in range(max(vocab.ids) + 1)],
        classes=str(program.classes) if program.classes else None,
        labels=[] if disguise.rotate else [dim.label for dim in blueprint.dims],
    )
    inverse, readers = np.linalg.inv(blueprint.basis(disguise)), {}
    for name, members in circuit.values.items():
        weights, bias = blueprint.reader(list(members.values()), len(members))
        readers[name] = inverse @ weights, bias
    model = load_model(checkpoint, device)
    own = {x.name: getattr(model, x.name) for x in fields(model)}
    own["name"] = f"{program.name or 'a program'}, compiled"
    return CompiledModel(
        **own,
        truth=_truth(circuit, layers),
        decoys=[
            str(Site("head", n, h))
            for n, layer in enumerate(layers)
            for h, head in enumerate(layer.heads)
            if head.channels and not head.steps
        ],
        checkpoint=checkpoint,
        _readers=readers,
    )


def _vocab(program: Program) -> Vocab:
    if program.vocab:
        return program.vocab
    name = task_name(program)
    return tasks.get(name).vocab if name else program.infer_vocab([[BOS]])


def _check_size(program: Program, what: str, needed: int, limit: int) -> None:
    if needed > limit:
        raise ProgramError(
            f"compiling this needs {what} {needed:,}, and the limit is {limit:,}: every member of "
            "a family gets a dimension, so use a smaller vocabulary or fewer indices",
            name=program.name,
        )


def _truth(circuit: Circuit, layers: list[Layer]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for step in circuit.values:
        sites = []
        for n, layer in enumerate(layers):
            sites += [Site("head", n, h) for h, x in enumerate(layer.heads) if step in x.steps]
            sites += [Site("mlp", n) for x in layer.writes if x.step == step]
        found[step] = found.get(circuit.aliases.get(step, ""), names(site_set(sites)))
    return found
