"""Causes in the positions: ids that training never reached, and distances that it never showed."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.crasp import structure
from circuitmatch.diagnosis.blame import Stage
from circuitmatch.diagnosis.suspects import Evidence, Suspect, difference, exact
from circuitmatch.diagnosis.trials import Exact, Half
from circuitmatch.experiment import gaps
from circuitmatch.experiment.criteria import SOUND_CONTROL
from circuitmatch.experiment.estimate import share
from circuitmatch.models import Model
from circuitmatch.models.adjusting import Adjustment, Nearer, adjusted
from circuitmatch.models.edits import Edit
from circuitmatch.sites import Site, joined, names

POSITIONS = Site("pos")
_AMOUNTS = 3
_OPENINGS = {
    "untrained positions": "Position ids past those of the training inputs do harm.",
    "turning positions": (
        "Each position embedding is sound, but those that lie far apart in the table do not fit "
        "together."
    ),
    "distances": "Tokens stand farther apart than they did in training.",
    "competing keys": "More keys compete for attention than did in training.",
}


@dataclass(frozen=True, eq=False)
class Moved(Suspect):
    """Short inputs get the position ids of long ones, with no more keys and no larger counts.

    A shift keeps their distances, and a gap does not. The control moves them in the same way, but
    only as far as the longest training input reaches.
    """

    how: Literal["shift", "gap"]

    def measure(self, half: Half) -> Evidence:
        far, control = self.exact(half, is_control=False), self.exact(half, is_control=True)
        figures = {
            "in_training": half.trained.value,
            "moved": far.mean(),
            "control": control.mean(),
        }
        if self.how == "shift":
            done = "Short inputs that start at later position ids, with the same distances"
        else:
            done = "Short inputs with one gap in their position ids, as if they were long"
        text = (
            f"{_OPENINGS[self.kind]} {done}, get {far.mean():.2f} of whole sequences right; with a "
            f"{self.how} that stays within {half.reach} positions, {control.mean():.2f} "
            f"({len(far)} inputs)."
        )
        checks = [(share(control), SOUND_CONTROL)]
        return Evidence(half.as_loss(difference(control, far)), figures, text, checks)

    def exact(self, half: Half, is_control: bool) -> Exact:
        """A long input has every id and distance up to its length, so each short one is moved by
        several amounts, and must be right under all."""
        sample, rng = half.short.sample, half.split.rng(self.how)
        at, lengths = gaps.drawn_seams(sample, rng), sample.batch.lengths
        beyond = rng.choice(half.long.sample.batch.lengths, len(lengths)) - half.reach
        found = []
        for k in range(1, _AMOUNTS + 1):
            ends = half.reach + beyond * k // _AMOUNTS
            if is_control:
                ends = lengths + (half.reach - lengths) * k // _AMOUNTS
            sizes = gaps.room(sample, ends)
            moved = sample.batch.with_offsets(sizes)
            if self.how == "gap":
                moved = gaps.with_gaps(sample.batch, at, sizes)
            found.append(exact(half.model, sample.of(moved)))
        return np.all(found, axis=0)


@dataclass(frozen=True, eq=False)
class Adjusted(Suspect):
    """Long inputs are run with shorter distances, or with scores that make up for their keys."""

    adjustment: Adjustment

    def model(self, half: Half) -> Model:
        assert half.model.network.transformer
        return half.model.running(adjusted(half.model.network.transformer, self.adjustment))

    def measure(self, half: Half) -> Evidence:
        before, after = half.long.exact(), exact(self.model(half), half.long.sample)
        text = (
            f"{_OPENINGS[self.kind]} If we {self.adjustment}, whole sequences go from "
            f"{before.mean():.2f} to {after.mean():.2f} ({len(after)} inputs)."
        )
        figures = {"before": before.mean(), "repaired": after.mean()}
        return Evidence(half.won_back(difference(after, before)), figures, text)


def nearer(trained: int, longest: int) -> Iterator[Nearer]:
    """Yield ways to give inputs of `longest` tokens only distances under `trained`."""
    for near in (trained // 2, trained // 8, 0):
        yield Nearer(near, round((trained - 1 - near) / (longest - 1 - near), 3))
    yield Nearer(3 * trained // 4, 0)


@dataclass(frozen=True, eq=False)
class Replaced(Suspect):
    """On long inputs, the embeddings of late positions are replaced by those of trained ones.

    With `sites`, only those read the replacement, since others may need the true position.
    """

    def measure(self, half: Half) -> Evidence:
        long = half.long
        place = long.sample.batch.place
        cells = np.flatnonzero(place >= half.reach)
        own = long.scorer.passes.everywhere([POSITIONS])[POSITIONS]
        longest = long.sample.batch.take(long.sample.batch.lengths.argmax()[None])
        table = half.model.run(longest, read=[POSITIONS], logits=False).activations[POSITIONS]
        period = structure.period(long.sample.program)
        trained = table[long.scorer.tensor(_folded(place[cells], half.reach, period))]
        if self.sites:
            change = long.scorer.edit(cells, trained - own[long.scorer.tensor(cells)])
            patch = {x: _reading(half, x, change) for x in self.sites}
            who = f"in what {joined(names(self.sites))} reads"
        else:
            patch, who = {POSITIONS: long.scorer.edit(cells, trained)}, "throughout"
        before, after = long.exact(), long.right_under(patch)
        repaired = long.sample.throughout(after).mean()
        text = (
            f"{_OPENINGS[self.kind]} With the embeddings from id {half.reach} on replaced by "
            f"earlier ones {who}, whole sequences go from {before.mean():.2f} to {repaired:.2f} "
            f"({len(before)} inputs)."
        )
        figures = {"first": half.reach, "before": before.mean(), "repaired": repaired}
        return Evidence(half.won_back(long.credit(after)), figures, text)


def readers(stage: Stage) -> Iterator[Replaced]:
    """Yield the replacement for a blamed step's MLPs and values, and then for all that it reads."""
    owners = [x.owner or x for x in stage.sites if x.kind == "mlp" or x.owner]
    for kinds in ("v", "qkv") if any(x.kind == "head" for x in owners) else ("",):
        sites = [x for x in owners if x.kind == "mlp"]
        sites += [Site(kind, x.layer, x.head) for x in owners if x.kind == "head" for kind in kinds]
        if sites:
            yield Replaced("untrained positions", step=stage.step, sites=tuple(sorted({*sites})))


def _folded(places: Int[np.ndarray, "n"], reach: int, period: int) -> Int[np.ndarray, "n"]:
    """Return the last trained place that equals each modulo the period."""
    return np.maximum(reach - 1 - (reach - 1 - places) % period, 0)


@torch.no_grad()
def _reading(half: Half, site: Site, change: Edit) -> Edit:
    """Return the edit by which one site alone sees this added to the residual stream."""
    assert half.model.transformer
    block, passes = half.model.transformer.layers[site.layer], half.long.scorer.passes
    source = Site("post", site.layer - 1) if site.layer else Site("embed")
    if site.kind == "mlp" and not block.is_parallel:
        source = Site("mid", site.layer)
    old = passes.everywhere([source])[source].to(block.attn.q.weight.dtype)

    def output(x: Float[Tensor, "cell d_model"]) -> Float[Tensor, "cell d"]:
        if site.kind == "mlp":
            written = block.mlp(block.ln2(x))
            return written if block.ln2_post is None else block.ln2_post(written)
        every = getattr(block.attn, site.kind)(block.ln1(x))
        each = every.unflatten(1, (-1, half.model.width(site)))
        return each[:, site.head * each.shape[1] // block.attn.n_heads]

    moved = old + change.values[change.rows].to(old.dtype)
    every = torch.arange(len(old), device=old.device)
    return Edit((output(moved) - output(old)).float(), every, add=True)
