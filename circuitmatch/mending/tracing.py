"""Our transformer as a function of the user's own weights, so that training it trains them.

Loading transposes, splits, repeats and rescales weights, in another way for each source. Yet each
of our numbers is a constant plus a multiple of one of theirs. Which one is found by loading the
model a few times, with each of their numbers scaled by a digit of its own index.
"""

from dataclasses import dataclass
from itertools import chain

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from circuitmatch.errors import ModelError
from circuitmatch.mending.originals import Original
from circuitmatch.models.adjusting import twin
from circuitmatch.models.importers.stored import Weights
from circuitmatch.models.transformer import Transformer
from circuitmatch.models.transformer.positions import Rotation

_BASE = 512
_STEP = 0.25
_LEAST = 0.02
"""Smaller weights are raised to this while they are traced, since zero has no multiples."""
_MOVED = 1e-5
"""A number that changes by less than this share of its size has only been rounded anew."""
_WHOLE = 0.2
"""How far from a whole number a digit may be read."""
_CHECKED_TOKENS, _SAME = 32, 2e-3

Flat = Float[Tensor, "n"]


@dataclass(frozen=True)
class Tracing:
    """`theirs` are the weights that can be trained, and `ours` the tensors that follow them."""

    skeleton: Transformer
    theirs: list[str]
    ours: dict[str, torch.Size]
    index: Int[Tensor, "n"]
    scale: Flat
    constant: Flat

    def to(self, device: torch.device) -> "Tracing":
        moved = (x.to(device) for x in (self.index, self.scale, self.constant))
        return Tracing(self.skeleton.to(device), self.theirs, self.ours, *moved)

    def tensors(self, weights: Weights) -> Weights:
        """Return our tensors for these weights of theirs. Gradients flow back to those."""
        flat = _flat(weights, self.theirs).to(self.scale.device)
        values = torch.addcmul(self.constant, self.scale, flat.index_select(0, self.index))
        return _shaped(values, self.ours)

    def sources(self, name: str, weights: Weights) -> tuple[str, ...]:
        """Return the weights of theirs that one tensor of ours follows."""
        index, scale = (_shaped(x, self.ours)[name] for x in (self.index, self.scale))
        ends = torch.tensor([weights[x].numel() for x in self.theirs]).cumsum(0)
        used = torch.searchsorted(ends, index[scale != 0].cpu(), right=True).unique()
        return tuple(self.theirs[k] for k in used.tolist())

    @torch.no_grad()
    def transformer(self, weights: Weights) -> Transformer:
        found = twin(self.skeleton)
        for name, x in self.tensors(weights).items():
            path, _, leaf = name.rpartition(".")
            part = found.get_submodule(path)
            is_parameter = isinstance(getattr(part, leaf), torch.nn.Parameter)
            setattr(part, leaf, torch.nn.Parameter(x, False) if is_parameter else x)
        return found

    @torch.no_grad()
    def setting(self, weights: Weights, wanted: Weights) -> Weights:
        """Return their weights, changed so that these tensors of ours have these values."""
        flat = _flat(weights, self.theirs).to(self.scale.device)
        now = self.tensors(weights)
        old, new = _flat(now, list(now)), _flat(now | wanted, list(now))
        at = (new != old) & (self.scale != 0)
        flat[self.index[at]] = ((new - self.constant) / self.scale)[at]
        return weights | _shaped(flat, {x: weights[x].shape for x in self.theirs})


@torch.no_grad()
def traced(original: Original, longest: int) -> Tracing:
    """Trace as many of the weights as can be, for inputs of up to `longest` tokens.

    Where loading multiplies two weights, such as a gain and a matrix, the gains are left as they
    are. If that is not enough, so is every matrix that it does not simply pass on.
    """
    true = _loaded(original, original.weights, longest)
    ids = torch.arange(min(true.n_ctx, _CHECKED_TOKENS)).remainder(true.sizes.d_vocab)[None]

    def attempt(names: list[str]) -> tuple[Tracing, bool]:
        found, is_whole = _attempt(original, names, longest)
        # A weight may also act through something that is no tensor of ours, such as an activation.
        given = found.transformer(original.weights)(ids)
        is_same = torch.allclose(given, true(ids), _SAME, _SAME, equal_nan=True)
        return found, is_whole and is_same

    names = list(original.weights)
    found, is_right = attempt(names)
    if not is_right:
        names = [x for x in names if sum(n > 1 for n in original.weights[x].shape) > 1]
        found, is_right = attempt(names)
    if not is_right:
        found, is_right = attempt(_passed_on(found, original.weights))
    if not is_right or not found.ours:
        raise ModelError("its weights cannot be told apart in the form in which we run it")
    return found


def _loaded(original: Original, weights: Weights, longest: int) -> Transformer:
    if (found := original.loaded(weights, longest).transformer) is None:
        raise ModelError("it runs through the hooks of TransformerLens alone")
    return found


def _attempt(original: Original, names: list[str], longest: int) -> tuple[Tracing, bool]:
    """Return what can be traced with these weights moving, and whether that is all that moves."""
    shapes = {x: original.weights[x].shape for x in names}
    start = _flat(original.weights, names)
    start = torch.where(start.abs() < _LEAST, torch.copysign(start.abs() + _LEAST, start), start)

    def loaded(digits: Tensor | int) -> Transformer:
        moved = start * (1 + _STEP * digits / _BASE)
        return _loaded(original, original.weights | _shaped(moved, shapes), longest)

    skeleton = loaded(0)
    before, after = _tensors(skeleton), _tensors(loaded(_BASE))
    ours = {x: y.shape for x, y in before.items() if _has_moved(y, after[x]).any()}
    base, whole = _flat(before, [*ours]), _flat(after, [*ours])
    moves = _has_moved(base, whole)
    index, is_read, unit = torch.zeros(len(base), dtype=torch.long), moves, 1
    while unit < len(start):
        tagged = _tensors(loaded(torch.arange(len(start)) // unit % _BASE))
        digit = torch.where(moves, _BASE * (_flat(tagged, [*ours]) - base) / (whole - base), 0)
        is_read = is_read & ((digit - digit.round()).abs() < _WHOLE)
        index, unit = index + unit * digit.round().long(), unit * _BASE
    is_read = is_read & (index >= 0) & (index < len(start))
    index = torch.where(is_read, index, 0)
    scale = torch.where(is_read, (whole - base) / (_STEP * start[index]), 0)
    constant = base - scale * start[index]
    # A padding token's embedding must stay zero, since norms would blow up what rounding leaves.
    constant = torch.where(constant.abs() < _MOVED * base.abs(), 0, constant)
    return Tracing(skeleton, names, ours, index, scale, constant), bool(is_read.equal(moves))


def _passed_on(tracing: Tracing, weights: Weights) -> list[str]:
    """Return the weights of which most numbers were traced."""
    is_used = torch.zeros(sum(weights[x].numel() for x in tracing.theirs), dtype=torch.bool)
    is_used[tracing.index[tracing.scale != 0]] = True
    each = _shaped(is_used, {x: weights[x].shape for x in tracing.theirs})
    return [name for name, x in each.items() if x.float().mean() > 0.9]


def _has_moved(old: Tensor, new: Tensor) -> Bool[Tensor, "..."]:
    return old.isfinite() & ((new - old).abs() > _MOVED * old.abs().clamp(min=0.1))


def _tensors(transformer: Transformer) -> Weights:
    parameters = transformer.named_parameters(remove_duplicate=False)
    every = chain(parameters, transformer.named_buffers(remove_duplicate=False))
    # Which dimension is the partner of one that does not turn is arbitrary, and differs by load.
    turns = tuple(
        f"{x}."
        for x, y in transformer.named_modules(remove_duplicate=False)
        if isinstance(y, Rotation)
    )
    return {name: x for name, x in every if x.is_floating_point() and not name.startswith(turns)}


def _flat(weights: Weights, names: list[str]) -> Flat:
    return torch.cat([weights[x].flatten().float() for x in names] or [torch.zeros(0)])


def _shaped(flat: Tensor, shapes: dict[str, torch.Size]) -> Weights:
    parts = flat.split([x.numel() for x in shapes.values()])
    return {name: x.view(shape) for (name, shape), x in zip(shapes.items(), parts, strict=True)}
