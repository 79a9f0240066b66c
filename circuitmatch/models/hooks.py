"""Sites as TransformerLens hooks. No other module knows a hook's name."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from circuitmatch.errors import InputError
from circuitmatch.sites import Site

_HOOKS = {
    "pos": "hook_pos_embed",
    "embed": "blocks.0.hook_resid_pre",
    "q": "blocks.{layer}.attn.hook_q",
    "k": "blocks.{layer}.attn.hook_k",
    "v": "blocks.{layer}.attn.hook_v",
    "head": "blocks.{layer}.attn.hook_z",
    "mid": "blocks.{layer}.hook_resid_mid",
    "mlp": "blocks.{layer}.hook_mlp_out",
    "post": "blocks.{layer}.hook_resid_post",
}


@dataclass(frozen=True)
class Edit:
    """Replace a site's activation by `values`, or add them to it, at the cells of `where`."""

    values: Float[Tensor, "cell d"]
    where: Bool[Tensor, "cell"]
    add: bool = False


def hook_name(site: Site) -> str:
    return _HOOKS[site.kind].format(layer=site.layer)


def reader(site: Site, real: Bool[Tensor, "seq pos"], into: list[Tensor]) -> Callable[..., None]:
    """A hook that appends the site's activation at the entries of `real`."""

    def read(activation: Tensor, hook: object) -> None:
        into.append(_part(activation, site, len(real))[real])

    return read


def editor(
    site: Site, edit: Edit, real: Bool[Tensor, "seq pos"], cells: Tensor
) -> Callable[..., Tensor]:
    """A hook that applies the edit. `cells` are the edit's rows for the entries of `real`."""
    if site.kind == "mid":
        # A tensor returned from that hook reaches the MLP but not the skip connection.
        raise InputError(f"{site} can be read but not patched; patch the heads before it")

    def write(activation: Tensor, hook: object) -> Tensor:
        # Position embeddings may come as one row, or as rows that share memory.
        edited = activation.expand(len(real), *activation.shape[1:]).clone()
        part = _part(edited, site, len(real))
        old, values = part[real], edit.values[cells]
        part[real] = torch.where(edit.where[cells, None], old + values if edit.add else values, old)
        return edited

    return write


def _part(activation: Tensor, site: Site, sequences: int) -> Float[Tensor, "seq pos d"]:
    return activation[:, :, site.head] if site.owner else activation.expand(sequences, -1, -1)
