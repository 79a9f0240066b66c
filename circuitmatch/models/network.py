"""The weights of a model, in the two forms in which they can be run."""

import copy
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from circuitmatch.models.transformer import Sizes, Transformer


@dataclass(eq=False)
class Network:
    """A transformer and a TransformerLens bridge, which share their weights.

    There is no transformer if it cannot represent the model. There is no bridge until one is
    asked for, since TransformerLens takes seconds to import.
    """

    transformer: Transformer | None
    own_bridge: Any = None
    """The bridge of a Hugging Face model, or a user's."""
    make_bridge: Callable[[Transformer], Any] | None = None
    """Makes `own_bridge`, for weights that Hugging Face has a class for."""
    read_bridge: Callable[[Any], Transformer] | None = None
    """Reads the transformer from `own_bridge`, with no weight copied."""
    _wrapped: Any = None

    @property
    def bridge(self) -> Any:
        if self.own_bridge is None and self.make_bridge and self.transformer:
            self.own_bridge = self.make_bridge(self.transformer)
            self._follow_bridge()
        if self.own_bridge is not None:
            return self.own_bridge
        if self._wrapped is None:
            from circuitmatch.models.bridging import bridged

            assert self.transformer
            self._wrapped = bridged(self.transformer)
        return self._wrapped

    @property
    def module(self) -> nn.Module:
        """Whichever form is there without being made."""
        return self.transformer or self.own_bridge

    @property
    def sizes(self) -> Sizes:
        if self.transformer:
            return self.transformer.sizes
        cfg = self.own_bridge.cfg
        return Sizes(
            n_layers=cfg.n_layers,
            n_heads=cfg.n_heads,
            n_key_value_heads=cfg.n_key_value_heads or cfg.n_heads,
            d_model=cfg.d_model,
            d_head=cfg.d_head,
            d_value=cfg.d_head,
            d_mlp=None if cfg.attn_only else cfg.d_mlp,
            n_ctx=cfg.n_ctx,
            d_vocab=cfg.d_vocab,
            d_vocab_out=self.own_bridge.W_U.shape[1],
            act_fn=cfg.act_fn,
        )

    def move(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        """Move the weights, in place."""
        self._wrapped = None
        if self.own_bridge is not None:
            self.own_bridge.to(device, print_details=False)
            source = self.own_bridge.original_model
            for name, x in (*source.named_parameters(), *source.named_buffers()):
                # Rounded, rotary frequencies would put distant angles far off.
                if x.is_floating_point() and x.dtype != dtype and "inv_freq" not in name:
                    x.data = x.data.to(dtype)
            self.own_bridge.cfg.dtype = dtype
        if self.transformer:
            self.transformer.to(device, dtype)
            self._follow_bridge()

    @torch.no_grad()
    def shuffled(self, seed: int, through_hooks: bool) -> "Network":
        """Return a copy of the form that is run, with each weight's entries in random order."""
        if through_hooks or not self.transformer:
            return self._shuffled_bridge(seed)
        weights = self.transformer.named_parameters()
        shuffled = {id(x): nn.Parameter(y, False) for x, y in _shuffled(weights, seed)}
        tables = {id(x): x for x in self.transformer.buffers()}
        return Network(copy.deepcopy(self.transformer, shuffled | tables))

    def _shuffled_bridge(self, seed: int) -> "Network":
        bridge = copy.deepcopy(self.bridge)
        for weight, shuffled in _shuffled(bridge.named_parameters(), seed):
            weight.copy_(shuffled)
        return Network(None, bridge)

    def _follow_bridge(self) -> None:
        """Let the transformer read the bridge's weights, so that it meets any edit of them."""
        if self.transformer and self.read_bridge and self.own_bridge is not None:
            theirs = dict(
                self.read_bridge(self.own_bridge).named_parameters(remove_duplicate=False)
            )
            for name, weight in self.transformer.named_parameters():
                weight.data = theirs[name].data


def _shuffled(weights: Iterable[tuple[str, Tensor]], seed: int) -> Iterable[tuple[Tensor, Tensor]]:
    """Yield each weight with its shuffled copy.

    The order follows from the weight's name, so it does not depend on which others a file has. An
    output layer that is tied to the embedding stays so.
    """
    first: tuple[Tensor, Tensor] | None = None
    for name, weight in weights:
        if first and first[0].shape == weight.shape and first[0].equal(weight):
            yield weight, first[1]
            continue
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
        pair = weight, weight.flatten()[order].view(weight.shape)
        first = first or pair
        yield pair
