"""The training recipe of Huang et al. (arXiv 2410.02140), on a GPT-2."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS, EOS, PAD
from circuitmatch.errors import InputError
from circuitmatch.models.checkpoint import Checkpoint
from circuitmatch.models.devices import own_random_state
from circuitmatch.training.data import Data
from circuitmatch.training.forward import config_of, position_penalty, transformer_of
from circuitmatch.training.objective import Labelled
from circuitmatch.training.recipe import Recipe
from circuitmatch.training.soap import Soap
from circuitmatch.training.strings import Lengths


class TrainingRun:
    period = 1
    """Position offsets are multiples of this."""

    def __init__(self, data: Data, recipe: Recipe, device: torch.device) -> None:
        self.data, self.recipe = data, recipe
        self.identity = {"towards": "", **data.identity, **asdict(recipe)}
        rng = np.random.default_rng([recipe.seed, 0])
        # Stopping is decided on its own sample, so that the reported accuracy is not selected on.
        self.stopping, *self.held_out = (
            data.label(draw(recipe.eval_size, lengths, rng))
            for draw, lengths in [
                (data.draw, data.bins[0]),
                *((data.held_out, x) for x in data.bins),
            ]
        )
        if not self.stopping.covered.any():
            raise InputError(
                "the program has no answer at any position of these inputs; look at one with "
                "circuitmatch run --trace, or give other --inputs"
            )
        with own_random_state(device):
            torch.manual_seed(recipe.seed)
            self.model = self._new_model().to(device)
            self._prepare()
        self.transformer = transformer_of(self.model, recipe.positions)
        self.weights = [p for p in self.model.parameters() if p.requires_grad]
        self.optimizer = self._new_optimizer()

    @torch.enable_grad()
    def step(self, step: int) -> None:
        """Take one step. All that is random follows from its number, which makes resuming exact."""
        recipe = self.recipe
        assert recipe.lr
        rng = np.random.default_rng([recipe.seed, step])
        if recipe.dropout:
            torch.manual_seed(int(rng.integers(2**62)))
        loss = self._loss(self.data.label(self._batch(self._lengths(step), rng)), rng)
        if recipe.penalty:
            loss = loss + recipe.penalty * position_penalty(self.transformer)
        if not loss.isfinite():
            raise InputError(f"the loss is not finite at step {step}; try a lower learning rate")
        falling = (recipe.steps - step + 1) / max(recipe.steps - recipe.warmup, 1)
        for group in self.optimizer.param_groups:
            group["lr"] = recipe.lr * min(step / max(recipe.warmup, 1), falling)
        self.optimizer.zero_grad()
        loss.backward()
        self._update()

    def finished(self) -> Any:
        """Return the model as a checkpoint holds it."""
        return self.model

    def measure(self, sample: Labelled) -> tuple[float, float]:
        """Return the finished model's share of sequences that are right, and its loss."""
        return sample.measure(transformer_of(self.finished(), self.recipe.positions))

    def checkpoint(self, step: int) -> Checkpoint:
        data, model, tokens = self.data, self.finished(), self.data.vocab
        fitting = {
            f"{low}-{high}": sample
            for (low, high), sample in zip(data.bins, self.held_out, strict=True)
            if sample.batch.lengths.max() <= model.config.n_positions
        }
        measured = {name: self.measure(sample) for name, sample in fitting.items()}
        weights = {key: x.detach().cpu().clone() for key, x in model.state_dict().items()}
        if model.config.tie_word_embeddings:
            weights["lm_head.weight"] = weights["transformer.wte.weight"]
        named = dict(zip(tokens.ids, tokens.tokens, strict=True))
        return Checkpoint(
            config=config_of(model, self.recipe.positions),
            weights=weights,
            vocab=[named.get(k, f"<unused{k}>") for k in range(max(tokens.ids) + 1)],
            classes=str(data.readout.classes) if data.readout and data.readout.classes else None,
            task=data.task.name if data.task else None,
            train_lengths=data.bins[0],
            training={
                "recipe": asdict(self.recipe),
                "steps_taken": step,
                "accuracy": {name: x[0] for name, x in measured.items()},
                "loss": {name: x[1] for name, x in measured.items()},
                "sequences": {name: len(x.batch) for name, x in fitting.items()},
                "measured_on": data.measured_on,
                **self._record(),
            },
        )

    def _lengths(self, step: int) -> Lengths:
        low, high = self.data.bins[0]
        if step >= self.recipe.curriculum or not self.data.task:
            return low, high
        lengths = self.data.task.lengths_in((low, high))
        return low, lengths[step * len(lengths) // self.recipe.curriculum]

    def _batch(self, lengths: Lengths, rng: np.random.Generator) -> Batch:
        """Random offsets let short sequences train the whole position table."""
        batch = self.data.draw(self.recipe.batch_size, lengths, rng)
        room = self.model.config.n_positions - batch.lengths
        return batch.with_offsets(rng.integers(room // self.period + 1) * self.period)

    def _loss(self, labelled: Labelled, rng: np.random.Generator) -> Float[Tensor, ""]:
        return labelled.loss(self.transformer, self.recipe.dropout or 0.0)

    def _update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=self.weights[0].is_cpu or None)
        self.optimizer.step()

    def _new_optimizer(self) -> torch.optim.Optimizer:
        if self.recipe.optimizer == "soap":
            return Soap.of(self.model)
        groups = [
            {"params": [p for p in self.weights if p.ndim > 1], "weight_decay": 0.01},
            {"params": [p for p in self.weights if p.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, fused=True)

    def _prepare(self) -> None:
        if self.recipe.positions == "nope":
            self.model.transformer.wpe.weight.requires_grad_(False).zero_()
        elif self.recipe.positions != "ape":
            del self.model.transformer.wpe

    def _record(self) -> dict[str, Any]:
        return {}

    @property
    def _is_tied(self) -> bool:
        """A program's answers need not be tokens, so its model has an output layer of its own."""
        return self.data.readout is None

    def _new_model(self) -> Any:
        recipe, vocab = self.recipe, self.data.vocab
        assert recipe.layers and recipe.heads and recipe.d_model and recipe.dropout is not None
        ids = dict(zip(vocab.tokens, vocab.ids, strict=True))
        config = GPT2Config(
            vocab_size=max(vocab.ids) + 1,
            n_positions=self.data.context,
            n_embd=recipe.d_model,
            n_layer=recipe.layers,
            n_head=recipe.heads,
            resid_pdrop=recipe.dropout,
            embd_pdrop=recipe.dropout,
            attn_pdrop=recipe.dropout,
            bos_token_id=ids.get(BOS),
            eos_token_id=ids.get(EOS),
            pad_token_id=ids.get(PAD),
            tie_word_embeddings=self._is_tied,
        )
        model = GPT2LMHeadModel(config)
        if not self._is_tied:
            model.lm_head = torch.nn.Linear(recipe.d_model, self.stopping.allowed.shape[1], False)
        return model
