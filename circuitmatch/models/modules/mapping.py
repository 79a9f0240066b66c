"""From a live module to a `Model`, which must give the module's own logits."""

import torch
from torch import nn

from circuitmatch.errors import ModelError, brief
from circuitmatch.models.checks import check_finite, difference
from circuitmatch.models.model import Model
from circuitmatch.models.modules.decoder import bridged
from circuitmatch.models.modules.graph import Unmapped
from circuitmatch.models.modules.running import Subject, plain_kernels
from circuitmatch.models.modules.structure import Structure

_CHECKS = 4


def from_module(module: nn.Module, name: str) -> Model:
    """Map a copy of a user's module to a model."""
    check_finite(module, name)
    with plain_kernels():
        subject = Subject(module, name)
        ids = subject.random(subject.length)
        if not subject.logits(ids).nan_to_num().equal(subject.logits(ids).nan_to_num()):
            raise ModelError(
                f"{name} gives other logits on each run, even after eval(); give F.dropout "
                "training=self.training, and scaled_dot_product_attention no dropout_p there"
            )
        try:
            graphs = subject.graph(subject.length), subject.graph(subject.n_ctx)
            structure = Structure(*graphs, subject.n_tokens)
            bridge = bridged(structure.decoder())
        except Unmapped as error:
            raise ModelError(f"cannot map {name} to a causal transformer: {error}") from None
        except Exception as error:  # Any operation of the user's may refuse to be rerun.
            raise ModelError(f"cannot follow what {name} computes: {brief(error)}") from error
        last = {"softmax": nn.Softmax(-1), "sigmoid": nn.Sigmoid()}.get(structure.dropped)
        gaps = []
        for seed, length in enumerate([subject.length] * _CHECKS + [subject.n_ctx], 1):
            wanted = subject.logits(ids := subject.random(length, seed))
            found = (last or nn.Identity())(bridge(ids[None]))[0, -len(wanted) :]
            # Padding at the start has nothing to attend to, and what follows is undefined.
            if torch.isfinite(wanted).all():
                gaps.append(difference(found, wanted))
    if not gaps or not all(is_close for _, is_close in gaps):
        raise ModelError(
            f"cannot map {name} to a causal transformer: each part fits at {subject.length} "
            f"tokens, but on inputs of up to {subject.n_ctx} the logits differ by "
            f"{max(gaps, default=[torch.nan])[0]:.2g}; does it have a sliding window?"
        )
    notes = [f"{name} ends in a {structure.dropped}; the logits are what it takes."] if last else []
    return Model(bridge, name, parity=max(gaps)[0], notes=tuple(notes))
