"""A transformer in TransformerLens, run on batches with sites read and edited."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge

from circuitmatch.batch import Batch
from circuitmatch.errors import InputError, ModelError
from circuitmatch.models.hooks import Edit, editor, hook_name, reader
from circuitmatch.models.padding import pad
from circuitmatch.sites import READS, Site, Sites
from circuitmatch.vocab import Vocab

# Floats in the widest tensor of one forward pass. Small passes stay in cache and pad little.
_PASS_FLOATS = {"cpu": 1_000_000, "cuda": 200_000_000, "mps": 20_000_000}


@dataclass(frozen=True)
class Run:
    """Logits and activations at the chosen cells, in the order of the cells."""

    logits: Float[Tensor, "n logit"]
    activations: dict[Site, Float[Tensor, "n d"]]


@dataclass(frozen=True, eq=False)
class Model:
    """`bridge` is the TransformerLens model. The rest is what its file said about it."""

    bridge: TransformerBridge = field(repr=False)
    name: str = ""
    vocab: Vocab | None = None
    task: str | None = None
    train_lengths: tuple[int, int] | None = None
    parity: float | None = None
    """The largest difference between the bridge's logits and the source model's, at load."""
    notes: tuple[str, ...] = ()
    """What had to be assumed to load it."""

    @property
    def cfg(self) -> Any:
        return self.bridge.cfg

    @property
    def device(self) -> torch.device:
        return next(self.bridge.parameters()).device

    @cached_property
    def n_logits(self) -> int:
        with torch.no_grad():
            ids = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            return int(self.bridge(ids).shape[-1])

    @cached_property
    def sites(self) -> Sites:
        """Every site that this architecture has, in the order of computation."""
        found = [Site("pos"), Site("embed")]
        # Where heads share keys and values, no one head's can be patched.
        shared = (self.cfg.n_key_value_heads or self.cfg.n_heads) != self.cfg.n_heads
        for layer in range(self.cfg.n_layers):
            for kind in ("q", "head") if shared else (*READS, "head"):
                found += [Site(kind, layer, head) for head in range(self.cfg.n_heads)]
            kinds = ("post",) if self.cfg.attn_only else ("mid", "mlp", "post")
            found += [Site(kind, layer) for kind in kinds]
        hooks = self.bridge.hook_dict
        return tuple(sorted(s for s in found if all(hook_name(p) in hooks for p in s.parts)))

    def sites_of(self, *kinds: str) -> Sites:
        return tuple(site for site in self.sites if site.kind in kinds)

    def vocab_for(self, declared: Vocab | None, fallback: Vocab | None = None) -> Vocab:
        """The vocabulary to run with: a program's, checked against ours; ours; or the fallback."""
        vocab = declared or self.vocab or fallback
        if vocab is None:
            raise ModelError(
                f"{self.name} does not say what its tokens are; add a vocab line to the program, "
                "with the tokens in id order"
            )
        if not vocab.has_own_ids and len(vocab) != self.cfg.d_vocab:
            raise ModelError(
                f"the vocabulary ({str(vocab)[:80]}) has {len(vocab)} tokens, but {self.name} "
                f"has {self.cfg.d_vocab}; list them all in id order, or give ids as word=1234"
            )
        if self.vocab:
            stored = dict(zip(self.vocab.ids, self.vocab.tokens, strict=True))
            for token, number in zip(vocab.tokens, vocab.ids, strict=True):
                if stored.get(number) != token:
                    raise ModelError(
                        f"the program's vocabulary has {token} at id {number}, but "
                        f"{self.name} has {stored.get(number, 'nothing')} there"
                    )
        return vocab

    def check(self, batch: Batch) -> None:
        """Refuse inputs that the model cannot read."""
        if max(batch.vocab.ids) >= self.cfg.d_vocab:
            raise ModelError(
                f"the vocabulary has ids up to {max(batch.vocab.ids)}, but the model has only "
                f"{self.cfg.d_vocab} tokens"
            )
        longest = int((batch.lengths + batch.offsets).max(initial=0))
        if longest > self.cfg.n_ctx:
            raise InputError(
                f"an input has {longest} tokens, but the model's context is {self.cfg.n_ctx}"
            )

    @torch.no_grad()
    def run(
        self,
        batch: Batch,
        at: Bool[np.ndarray, "cell"] | None = None,
        read: Iterable[Site] = (),
        edits: Mapping[Site, Edit] | None = None,
        logits: bool = True,
    ) -> Run:
        """Run on the batch, and keep results at the cells of `at` (by default, all)."""
        self.check(batch)
        read, edits = list(read), edits or {}
        for site in (*read, *edits):
            if site not in self.sites:
                raise InputError(
                    f"the model has no site {site}: it has {self.cfg.n_layers} layers of "
                    f"{self.cfg.n_heads} heads, counted from 0"
                )
        keep = np.ones(len(batch.symbols), bool) if at is None else at
        stores: dict[Site, list[Tensor]] = {part: [] for site in read for part in site.parts}
        outputs, visited = [], []
        for sequences in self._passes(batch):
            cells = batch.cells(sequences)
            ids, positions, real = pad(batch.take(sequences), self.device)
            rows = torch.from_numpy(cells).to(self.device)
            kept = real.masked_scatter(real, torch.from_numpy(keep[cells]).to(self.device))
            hooks: list[tuple[str | Callable, Callable]] = [
                *((hook_name(site), editor(site, x, real, rows)) for site, x in edits.items()),
                *((hook_name(site), reader(site, kept, into)) for site, into in stores.items()),
            ]
            # Without a mask, Hugging Face reads repeated position ids as packed sequences.
            result = self.bridge.run_with_hooks(
                ids, position_ids=positions, attention_mask=torch.ones_like(ids), fwd_hooks=hooks
            )
            outputs.append(result[kept] if logits else result[..., :0][kept])
            visited.append(cells[keep[cells]])
        order = torch.from_numpy(np.argsort(np.concatenate(visited))).to(self.device)
        joined = {part: torch.cat(pieces)[order] for part, pieces in stores.items()}
        activations = {site: torch.cat([joined[p] for p in site.parts], dim=1) for site in read}
        return Run(torch.cat(outputs)[order], activations)

    def to_residual(self, site: Site, activation: Float[Tensor, "n d"]) -> Float[Tensor, "n model"]:
        """What the activation of a head or an MLP adds to the residual stream."""
        if site.kind != "head":
            return activation
        weights = self.bridge.W_O[site.layer, site.head].detach()
        return einsum(activation, weights, "n head, head model -> n model")

    def shuffled(self, seed: int) -> "Model":
        """The control: a copy with the entries of each weight tensor in random order."""
        bridge = copy.deepcopy(self.bridge)
        generator = torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for weight in bridge.parameters():
                order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
                weight.copy_(weight.flatten()[order].view(weight.shape))
        return replace(self, bridge=bridge, name=f"{self.name} (weights shuffled)")

    def _passes(self, batch: Batch) -> Iterator[Int[np.ndarray, "seq"]]:
        """Groups of sequences of similar length, longest first."""
        order = np.argsort(-batch.lengths, kind="stable")
        floats = _PASS_FLOATS.get(self.device.type, _PASS_FLOATS["cpu"])
        while len(order):
            length = int(batch.lengths[order[0]])
            width = max(4 * self.cfg.d_model, self.cfg.d_vocab, self.cfg.n_heads * length)
            size = max(max(floats // width, 1024) // length, 1)
            yield order[:size]
            order = order[size:]
