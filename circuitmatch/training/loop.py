"""The training recipe of Huang et al. (arXiv 2410.02140), on a Hugging Face GPT-2."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from circuitmatch.errors import InputError
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.devices import own_random_state, pick_device
from circuitmatch.progress import Progress, silent
from circuitmatch.tasks import Task
from circuitmatch.training import resume
from circuitmatch.training.forward import position_penalty
from circuitmatch.training.objective import Labelled
from circuitmatch.training.recipe import Recipe
from circuitmatch.vocab import BOS, EOS, PAD

SAVE_SECONDS = 20.0
"""The most work that a kill loses."""


def train(
    task: Task,
    recipe: Recipe | None = None,
    device: str = "auto",
    progress: Progress = silent,
    *,
    state: str | Path | None = None,
    snapshot_every: int = 0,
    on_snapshot: Callable[[int, Checkpoint], None] | None = None,
) -> Checkpoint:
    """Train on fresh samples, each at a random position offset, and measure the result.

    With `state`, the run keeps its progress in that file, and a later call goes on from there to
    the weights that an unbroken run would reach. The caller deletes it once the result is safe.
    """
    run = _Run(task, (recipe or Recipe()).resolved(task), pick_device(device))
    recipe, identity = run.recipe, {"task": task.name, **asdict(run.recipe)}
    step = resume.load(Path(state), identity, run.model, run.optimizer) if state else 0
    saved = time.monotonic()
    with own_random_state(run.model.device):
        for step in range(step + 1, recipe.steps + 1):  # noqa: B020
            run.step(step)
            progress("Training", step, recipe.steps)
            if on_snapshot and snapshot_every and step % snapshot_every == 0:
                on_snapshot(step, run.checkpoint(step))
            if step % recipe.eval_every == 0:
                right, loss = run.stopping.measure(run.model)
                progress(f"Step {step}: loss {loss:.4f}, {right:.2%} of sequences right", 1, 1)
                if right == 1:
                    break
            if state and time.monotonic() - saved >= SAVE_SECONDS:
                resume.save(Path(state), identity, step, run.model, run.optimizer)
                saved = time.monotonic()
    return run.checkpoint(step)


class _Run:
    def __init__(self, task: Task, recipe: Recipe, device: torch.device) -> None:
        self.task, self.recipe, self.bins = task, recipe, recipe.length_bins(task)
        rng = np.random.default_rng([recipe.seed, 0])
        # Stopping is decided on its own sample, so that the reported accuracy is not selected on.
        self.stopping, *self.held_out = (
            Labelled.of(task, task.sample(recipe.eval_size, lengths, rng))
            for lengths in (self.bins[0], *self.bins)
        )
        with own_random_state(device):
            torch.manual_seed(recipe.seed)
            self.model = _new_model(task, recipe, task.tokens_at(self.bins[-1][1])).to(device)
        self.weights = [p for p in self.model.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in self.weights if p.ndim > 1], "weight_decay": 0.01},
            {"params": [p for p in self.weights if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)

    @torch.enable_grad()
    def step(self, step: int) -> None:
        """All that is random in a step follows from its number, which makes resuming exact."""
        recipe, model = self.recipe, self.model.train()
        assert recipe.lr
        rng = np.random.default_rng([recipe.seed, step])
        if recipe.dropout:
            torch.manual_seed(int(rng.integers(2**62)))
        batch = self.task.sample(recipe.batch_size, self.bins[0], rng)
        # Random offsets let short sequences train the whole position table.
        batch = batch.with_offsets(rng.integers(model.config.n_positions - batch.lengths + 1))
        loss = Labelled.of(self.task, batch).loss(model)
        if recipe.penalty:
            loss = loss + recipe.penalty * position_penalty(model)
        if not loss.isfinite():
            raise InputError(f"the loss is not finite at step {step}; try a lower learning rate")
        falling = (recipe.steps - step + 1) / max(recipe.steps - recipe.warmup, 1)
        for group in self.optimizer.param_groups:
            group["lr"] = recipe.lr * min(step / max(recipe.warmup, 1), falling)
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=loss.is_cpu or None)
        self.optimizer.step()

    def checkpoint(self, step: int) -> Checkpoint:
        measured = [sample.measure(self.model) for sample in self.held_out]
        names = [f"{low}-{high}" for low, high in self.bins]
        accuracy, loss = (dict(zip(names, x, strict=True)) for x in zip(*measured, strict=True))
        weights = {key: x.detach().cpu().clone() for key, x in self.model.state_dict().items()}
        weights["lm_head.weight"] = weights["transformer.wte.weight"]
        return Checkpoint(
            config=self.model.config.to_diff_dict(),
            weights=weights,
            vocab=list(self.task.vocab.tokens),
            task=self.task.name,
            train_lengths=self.bins[0],
            training={
                "recipe": asdict(self.recipe),
                "steps_taken": step,
                "accuracy": accuracy,
                "loss": loss,
            },
        )


def _new_model(task: Task, recipe: Recipe, n_ctx: int) -> Any:
    assert recipe.layers and recipe.heads and recipe.d_model and recipe.dropout is not None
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
    model = GPT2LMHeadModel(config)
    if recipe.positions == "nope":
        model.transformer.wpe.weight.requires_grad_(False).zero_()
    return model
