"""A transformer, run on batches with sites read and edited."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array
from torch import Tensor

from circuitmatch.arguments import plain_defaults
from circuitmatch.crasp import Program
from circuitmatch.crasp.readout import Readout
from circuitmatch.data.batch import Batch
from circuitmatch.data.inputs import Sequences, read_inputs
from circuitmatch.data.vocab import Vocab
from circuitmatch.errors import InputError, ModelError
from circuitmatch.models.edits import Edit, Patch
from circuitmatch.models.frames import frame
from circuitmatch.models.hooks import attention, hook_name
from circuitmatch.models.network import Network
from circuitmatch.models.opened import Opened
from circuitmatch.models.outputs import choices
from circuitmatch.models.passes import BySite, Run
from circuitmatch.models.runner import Runner
from circuitmatch.models.shortcut import patterns
from circuitmatch.models.transformer import Sizes, Transformer
from circuitmatch.sites import READS, Site, Sites


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded model, with what its file said about it. `load_model` makes one."""

    network: Network = field(repr=False)
    name: str = ""
    vocab: Vocab | None = None
    task: str | None = None
    train_lengths: tuple[int, int] | None = None
    training: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The recipe, steps and accuracy by length of a model that `train` made."""
    parity: float | None = None
    """How far its logits were from those of the user's model at load. None for bare weights."""
    notes: tuple[str, ...] = ()
    """What had to be assumed to load it, and any hooks that were left on it."""
    labels: tuple[str, ...] = field(default=(), repr=False)
    """What each dimension of the residual stream holds, in a compiled model."""
    origin: tuple[str, ...] = field(default=(), repr=False)
    """The path and flags that load it from the command line, if any do."""
    token_id: Callable[[str], int | None] | None = field(default=None, repr=False)
    """The tokenizer's id for a word, if there is a tokenizer."""
    ids: tuple[int, ...] | None = field(default=None, repr=False)
    """If set, the model is seen through these of its tokens alone, numbered from 0."""
    shortcuts: bool = True
    """If false, every pass goes through the bridge's hooks, and so meets any that were added."""
    unhooked: frozenset[Site] = field(default=frozenset(), repr=False)
    """Sites whose hooks the bridge has, but which failed their check at load."""
    classes: Vocab | None = None
    """The names of the logits, if the file gives any."""
    rounding: float = field(default=0.0, repr=False)
    """How far rounding errors alone move its logits, as measured at load."""
    has_guesses: bool = field(default=False, repr=False)
    """Whether an option that its file does not give, such as the activation, had to be guessed."""
    opened: Opened | None = field(default=None, repr=False)
    """What it was loaded from, so that mended weights can be put back in that form."""

    @property
    def bridge(self) -> Any:
        """The TransformerLens model. It has the same weights, and is made when first asked for."""
        with plain_defaults():
            return self.network.bridge

    @cached_property
    def transformer(self) -> Transformer | None:
        """What runs the model, unless that is left to the hooks of the bridge."""
        whole = self.network.transformer if self.shortcuts else None
        return whole.with_logits(self.columns) if whole and self.columns is not None else whole

    @cached_property
    def columns(self) -> Int[Tensor, "logit"] | None:
        """The logits that are kept, if not all. A classifier keeps its own."""
        is_language_model = self.ids and self.cfg.d_vocab_out == self.cfg.d_vocab
        return torch.tensor(self.ids, device=self.device) if is_language_model else None

    @property
    def n_tokens(self) -> int:
        """The size of the input vocabulary."""
        return len(self.ids) if self.ids else int(self.cfg.d_vocab)

    @cached_property
    def n_weights(self) -> int:
        """Those of the blocks, which set what a pass costs."""
        own = self.network.transformer
        return sum(x.numel() for x in (own.layers if own else self.bridge.blocks).parameters())

    def limited_to(self, vocab: Vocab) -> "Model":
        """Return the model with only these tokens, so that the other logits cost nothing."""
        ids = tuple(self.ids[k] for k in vocab.ids) if self.ids else vocab.ids
        return replace(self, ids=ids, vocab=Vocab.of(vocab.tokens), token_id=None)

    @cached_property
    def cfg(self) -> Sizes:
        """The sizes, as TransformerLens names them: `n_layers`, `n_heads`, `d_model` and so on."""
        return self.network.sizes

    @cached_property
    def device(self) -> torch.device:
        return next(self.network.module.parameters()).device

    @property
    def n_logits(self) -> int:
        """The size of the output."""
        return self.cfg.d_vocab_out if self.columns is None else len(self.columns)

    @cached_property
    def sites(self) -> Sites:
        """Every site that this architecture has, in the order of computation."""
        found = [Site("pos"), Site("embed")]
        for layer in range(self.cfg.n_layers):
            for kind in ("q", "head") if self._shares_keys else (*READS, "head"):
                found += [Site(kind, layer, head) for head in range(self.cfg.n_heads)]
            found += [Site(kind, layer) for kind in ("mid", "mlp", "post")]
        return tuple(sorted(x for x in found if all(map(self._has, x.parts))))

    def _has(self, part: Site) -> bool:
        if self.transformer is None:
            is_hooked = hook_name(part) in self.bridge.hook_dict and part not in self.unhooked
            return is_hooked and not (self.cfg.attn_only and part.kind in ("mid", "mlp"))
        block = self.transformer.layers[part.layer]
        if part.kind == "pos":
            return self.transformer.pos is not None
        if part.kind in ("mid", "mlp"):
            return block.mlp is not None and not (part.kind == "mid" and block.is_parallel)
        return True

    def site(self, name: Site | str) -> Site:
        """Return the site of that name, or raise an error that says why this model has none."""
        site, cfg = Site.parse(name), self.cfg
        if site in self.sites:
            return site
        has_mlp = Site("mlp", site.layer) in self.sites
        causes = {
            f"it has {cfg.n_layers} layers of {cfg.n_heads} heads, counted from 0": (
                site.layer >= cfg.n_layers or site.head >= cfg.n_heads
            ),
            "its heads share their keys and values (grouped queries), so no one head's can be "
            "patched": site.is_read and site.kind != "q" and self._shares_keys,
            "it adds no position embedding to the residual stream": site.kind == "pos",
            f"that block has no MLP; L{site.layer}.post follows its attention": (
                site.kind in ("mid", "mlp") and not has_mlp
            ),
            "attention and MLP run in parallel, so there is no such point between them": (
                site.kind == "mid" and site not in self.unhooked
            ),
            "TransformerLens has no working hook for it in this architecture": True,
        }
        raise InputError(f"the model has no site {site}: {next(x for x in causes if causes[x])}")

    @property
    def _shares_keys(self) -> bool:
        return self._group > 1

    @property
    def _group(self) -> int:
        """How many heads one site of keys serves. Our own pass gives each head a copy."""
        return 1 if self.transformer else self.cfg.n_heads // self.cfg.n_key_value_heads

    def values_of(self, head: Site) -> Site | None:
        """Return where the head's values can be read, though other heads may share them."""
        site = Site("v", head.layer, head.head // self._group)
        return site if self._has(site) else None

    def reach(self, head: Site) -> int | None:
        """Return the greatest distance at which a head sees a key, if it has a sliding window."""
        whole = self.network.transformer
        if whole is None or (bias := whole.layers[head.layer].attn.bias) is None:
            return None
        is_seen = bias[head.head % len(bias)].isfinite()
        # A table by query and distance also has entries for keys before the first.
        is_seen = is_seen[0] if len(is_seen) == 1 else is_seen.tril().any(0)
        farthest = int(is_seen.nonzero().max())
        return farthest if farthest < len(is_seen) - 1 else None

    def sites_of(self, *kinds: str) -> Sites:
        """Return the sites of these kinds, such as `head`, `mlp` or `post`."""
        return tuple(site for site in self.sites if site.kind in kinds)

    def vocab_for(self, declared: Vocab | None, fallback: Vocab | None = None) -> Vocab:
        """Return the vocabulary to run with: a program's, checked against ours; ours; or the
        fallback."""
        vocab = declared or self.vocab or fallback
        if vocab is None:
            raise ModelError(
                f"{self.name} does not say what its tokens are; add a vocab line to the program, "
                "with the tokens in id order"
            )
        # Training towards a program adds `<bos>` to a vocabulary that lacks it.
        if self.vocab and self.vocab == vocab.with_bos():
            return self.vocab
        if not vocab.has_own_ids and len(vocab) != self.n_tokens:
            if self.token_id:
                return self._tokenized(vocab)
            raise ModelError(
                f"the vocabulary ({str(vocab)[:80]}) has {len(vocab)} tokens, but {self.name} "
                f"has {self.n_tokens}; list them all in id order, or give ids as word=1234"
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

    def with_classes(self, program: Program) -> Program:
        """Give the program our classes, if it has none. Where both have some, they must agree."""
        if self.classes and program.classes not in (None, self.classes):
            raise ModelError(
                f"the program's classes are {str(program.classes)[:80]}, but {self.name} has "
                f"{str(self.classes)[:80]}"
            )
        return replace(program, classes=self.classes) if self.classes else program

    def _tokenized(self, vocab: Vocab) -> Vocab:
        assert self.token_id
        words: dict[int, str] = {}
        for token in vocab.tokens:
            number = self.token_id(token)
            if number is None or number in words:
                cause = "no single token" if number is None else f"the same id as {words[number]}"
                raise ModelError(
                    f"the tokenizer of {self.name} has {cause} for {token}; choose another word, "
                    "or give ids in the vocab line, as word=1234"
                )
            words[number] = token
        return Vocab(vocab.tokens, tuple(words))

    def bound(self, program: Program, inputs: Sequences) -> tuple[Program, Readout, Batch]:
        """Return the program and the inputs in the vocabulary to run with, and how the output is
        read."""
        vocab = self.vocab_for(program.vocab, inputs.vocab if isinstance(inputs, Batch) else None)
        program = self.with_classes(program).with_vocab(vocab)
        return program, Readout.of(program, self.n_logits), read_inputs(inputs, vocab)

    def check(self, batch: Batch) -> None:
        """Refuse inputs that the model cannot read."""
        if not isinstance(batch, Batch):
            raise InputError("this takes a Batch; make one with read_inputs(sequences, vocab)")
        if max(batch.vocab.ids) >= self.n_tokens:
            raise ModelError(
                f"the vocabulary has ids up to {max(batch.vocab.ids)}, but the model has only "
                f"{self.n_tokens} tokens"
            )
        if clash := self._clash(batch.vocab):
            raise ModelError(f"{clash}; make the batch with read_inputs(sequences, model.vocab)")
        longest = 1 + int(batch.position_ids.max(initial=0))
        if longest > self.cfg.n_ctx:
            raise InputError(
                f"an input has {longest} tokens, but the model's context is {self.cfg.n_ctx}"
            )

    def renumbered(self, batch: Batch) -> Batch:
        """Return the batch with the ids that the model has for its tokens."""
        if not (isinstance(batch, Batch) and self.vocab and self._clash(batch.vocab)):
            return batch
        return batch.with_vocab(self.vocab)

    def _clash(self, vocab: Vocab) -> str | None:
        """Describe a token that has one id in this vocabulary and another in ours."""
        if self.vocab is None or vocab == self.vocab:
            return None
        for token, number in zip(vocab.tokens, vocab.ids, strict=True):
            if (
                token in self.vocab
                and (ours := self.vocab.ids[self.vocab.symbols[token]]) != number
            ):
                return f"the batch has {token} at id {number}, and {self.name} has it at {ours}"
        return None

    def hook_name(self, site: Site | str) -> str:
        """Return the bridge's hook for a site.

        For a head it has every head's, on its third axis.
        """
        if (found := self.site(site)).kind == "kv":
            raise InputError(f"the model has no one hook for {site}; it has one for .k and for .v")
        return hook_name(found)

    def side_by_side(self, layer: Site) -> Sites:
        """Return the parts that make up a site's `whole_layer`, in their order there."""
        if not layer.owner:
            return (layer,)
        return tuple(replace(layer, head=k) for k in range(self.cfg.n_heads))

    def width(self, part: Site) -> int:
        if not part.owner:
            return self.cfg.d_model
        return self.cfg.d_head if part.kind in ("q", "k") else self.cfg.d_value

    @plain_defaults()
    def run(
        self,
        batch: Batch,
        at: Bool[np.ndarray, "cell"] | None = None,
        read: Iterable[Site | str] = (),
        edits: Mapping[Any, Edit] | None = None,
        logits: bool = True,
    ) -> Run:
        """Run on the batch, and keep results at the cells of `at` (by default, all).

        Sites may be given by name, and `activations` takes a site or its name.
        """
        sites = map(self.site, [read] if isinstance(read, str | Site) else read)
        patch = {self.site(site): edit for site, edit in (edits or {}).items()}
        run = Runner(self, self.renumbered(batch), at, least_logit=-np.inf).run(
            sites, patch, logits
        )
        return Run(run.logits, BySite(run.activations))

    def predict(self, program: Program, batch: Sequences) -> Int[np.ndarray, "n"]:
        """Return the output in the form of `Program.predict`, read as the program says."""
        program, readout, batch = self.bound(program, batch)
        (outputs,) = self.outputs(readout, batch, readout.scored(program.run(batch)))
        return readout.answers(outputs)

    @plain_defaults()
    def outputs(
        self,
        readout: Readout,
        batch: Batch,
        at: Bool[np.ndarray, "cell"],
        patches: Sequence[Patch] = ({},),
    ) -> list[csr_array]:
        """Return what it predicts at the cells of `at` under each patch, in the form of a
        program's."""
        runner = Runner(self, batch, at, resume=len(patches) > 1)
        found = dict(runner.each(patches, partial(choices, readout)))
        chosen = torch.stack([found[k] for k in range(len(patches))]).cpu().numpy()
        return [readout.model_predictions(x) for x in chosen]

    @plain_defaults()
    @torch.no_grad()
    def attention(
        self, batch: Batch, heads: Iterable[Site | str]
    ) -> dict[Site, Float[Tensor, "seq query key"]]:
        """Return the heads' attention patterns, padded to the longest sequence."""
        self.check(batch := self.renumbered(batch))
        whole = frame(
            batch, np.ones(len(batch.symbols), bool), np.arange(len(batch)), self.device, self.ids
        )
        sites = [*map(self.site, heads)]
        if self.transformer:
            return BySite(patterns(self.transformer, whole, sites))
        return BySite(attention(self.bridge, whole, sites))

    def to_residual(self, site: Site, activation: Float[Tensor, "n d"]) -> Float[Tensor, "n model"]:
        """Return what the activation of a head or an MLP adds to the residual stream."""
        if site.kind != "head":
            return activation
        if own := self.network.transformer:
            weights = own.layers[site.layer].attn.o.weight.T.chunk(self.cfg.n_heads)[site.head]
        else:
            weights = self.bridge.blocks[site.layer].attn.W_O[site.head].detach()
        return einsum(activation, weights.float(), "n head, head model -> n model")

    def running(self, transformer: Transformer) -> "Model":
        """Return a model with the same tokens and classes, which this transformer runs."""
        return replace(self, network=Network(transformer), origin=(), opened=None)

    @plain_defaults()
    def shuffled(self, seed: int) -> "Model":
        """Return the control: a copy with the entries of each weight tensor in random order."""
        network = self.network.shuffled(seed, through_hooks=not self.shortcuts)
        name = f"{self.name} (weights shuffled)"
        return replace(self, network=network, name=name, origin=(), opened=None)
