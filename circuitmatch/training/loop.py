"""The training recipe of Huang et al. (arXiv 2410.02140), on a Hugging Face GPT-2."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from circuitmatch.batch import Batch
from circuitmatch.errors import InputError
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.devices import pick_device
from circuitmatch.models.frames import frame
from circuitmatch.progress import Progress, silent
from circuitmatch.tasks import Task
from circuitmatch.vocab import BOS, EOS, PAD


@dataclass(frozen=True)
class Recipe:
    """The paper's settings. One left as None is the task's own."""

    layers: int | None = None
    heads: int | None = None
    d_model: int | None = None
    max_length: int | None = None
    """Train on lengths up to this. The position table covers three times as much."""
    steps: int = 30_000
    lr: float | None = None
    batch_size: int = 64
    dropout: float | None = None
    eval_every: int = 3_000
    """Training ends at the first evaluation with every sequence right."""
    eval_size: int = 2_000
    seed: int = 0


def train(
    task: Task, recipe: Recipe | None = None, device: str = "auto", progress: Progress = silent
) -> Checkpoint:
    """Train on fresh samples, each at a random position offset, and measure the result."""
    recipe = recipe or Recipe()
    for name, value in asdict(recipe).items():
        if name not in ("dropout", "seed") and value is not None and not value > 0:
            raise InputError(f"{name} must be above 0, not {value}")
    longest = recipe.max_length or task.train_lengths[1]
    given = {name: value for name, value in asdict(recipe).items() if value is not None}
    recipe = Recipe(**{**asdict(task.defaults), "max_length": longest, **given})
    where = pick_device(device)
    rng = np.random.default_rng(recipe.seed)
    bins = [(k * longest + 1, min((k + 1) * longest, task.max_length)) for k in (1, 2)]
    bins = [(1, longest), *filter(task.lengths_in, bins)]
    held_out = [task.sample(recipe.eval_size, lengths, rng) for lengths in bins]
    # Stopping is decided on its own sample, so that the reported accuracy is not selected on.
    stopping = task.sample(recipe.eval_size, bins[0], rng)

    with torch.random.fork_rng():
        torch.manual_seed(recipe.seed)
        model = _new_model(task, recipe, task.tokens_at(bins[-1][1])).to(where)
        steps = _fit(model, task, recipe, bins[0], stopping, rng, progress)
    accuracy = {
        f"{low}-{high}": _accuracy(model, task, batch)
        for (low, high), batch in zip(bins, held_out, strict=True)
    }
    return Checkpoint(
        config=model.config.to_diff_dict(),
        weights={key: value.cpu() for key, value in model.state_dict().items()},
        vocab=list(task.vocab.tokens),
        task=task.name,
        train_lengths=bins[0],
        training={"recipe": asdict(recipe), "steps_taken": steps, "accuracy": accuracy},
    )


def _new_model(task: Task, recipe: Recipe, n_ctx: int) -> Any:
    assert recipe.layers and recipe.heads and recipe.d_model and recipe.dropout is not None
    if recipe.d_model % recipe.heads:
        raise InputError(f"a width of {recipe.d_model} does not divide into {recipe.heads} heads")
    if not 0 <= recipe.dropout < 1:
        raise InputError(f"dropout must be at least 0 and below 1, not {recipe.dropout}")
    ids = task.vocab.symbols
    config = GPT2Config(
        vocab_size=len(ids),
        n_positions=n_ctx,
        n_embd=recipe.d_model,
        n_layer=recipe.layers,
        n_head=recipe.heads,
        resid_pdrop=recipe.dropout,
        embd_pdrop=recipe.dropout,
        attn_pdrop=recipe.dropout,
        bos_token_id=ids[BOS],
        eos_token_id=ids[EOS],
        pad_token_id=ids[PAD],
    )
    return GPT2LMHeadModel(config)


def _fit(
    model: torch.nn.Module,
    task: Task,
    recipe: Recipe,
    lengths: tuple[int, int],
    stopping: Batch,
    rng: np.random.Generator,
    progress: Progress,
) -> int:
    """Train in place, and return the number of steps taken."""
    assert recipe.lr
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=recipe.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / recipe.steps)
    n_ctx = model.get_parameter("transformer.wpe.weight").shape[0]
    for step in range(1, recipe.steps + 1):
        batch = task.sample(recipe.batch_size, lengths, rng)
        # Random offsets let short sequences train the whole position table.
        batch = batch.with_offsets(rng.integers(n_ctx - batch.lengths + 1))
        logits, wanted, _ = _forward(model.train(), task, batch)
        criterion = F.cross_entropy if task.score == "token" else F.binary_cross_entropy_with_logits
        loss = criterion(logits, wanted.float())
        if not loss.isfinite():
            raise InputError(f"the loss is not finite at step {step}; try a lower learning rate")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        progress("Training", step, recipe.steps)
        if step % recipe.eval_every == 0:
            right = _accuracy(model, task, stopping)
            progress(f"Step {step}: loss {loss.item():.4f}, {right:.2%} of sequences right", 1, 1)
            if right == 1:
                break
    return step


def _forward(
    model: torch.nn.Module, task: Task, batch: Batch
) -> tuple[Float[Tensor, "n vocab"], Bool[Tensor, "n vocab"], np.ndarray]:
    """Logits and targets at the positions that the loss covers, and the sequence of each."""
    device = next(model.parameters()).device
    targets = [t for n in range(len(batch)) for t in task.targets(batch.tokens(n))]
    cells = np.flatnonzero([t is not None for t in targets])
    wanted = np.zeros((len(cells), len(batch.vocab)), dtype=bool)
    for row, cell in enumerate(cells):
        for token in targets[cell] or ():
            wanted[row, batch.vocab.symbols[token]] = True
    covered = np.array([t is not None for t in targets])
    padded = frame(batch, covered, np.arange(len(batch)), device)
    ids, positions = padded.ids, padded.every.positions
    logits = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
    logits = padded.wanted.pick(padded.wanted.of(logits))
    return logits, torch.from_numpy(wanted).to(device), batch.sequence[cells]


@torch.no_grad()
def _accuracy(model: torch.nn.Module, task: Task, batch: Batch) -> float:
    """The share of sequences that are right at every position that the loss covers."""
    wrong = 0
    for part in np.array_split(np.argsort(batch.lengths), -(-len(batch) // 64)):
        logits, wanted, sequence = _forward(model.eval(), task, batch.take(part))
        given = logits > 0 if task.score == "set" else logits == logits.amax(1, keepdim=True)
        wrong += len(np.unique(sequence[(given != wanted).any(1).cpu().numpy()]))
    return (len(batch) - wrong) / len(batch)
