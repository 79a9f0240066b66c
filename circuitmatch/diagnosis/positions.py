"""Causes in the positions: ids that training never reached, and distances that it never showed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from circuitmatch.crasp import structure
from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.blame import Stage
from circuitmatch.diagnosis.suspects import Evidence, Suspect, difference, exact
from circuitmatch.diagnosis.trials import Exact, Half, Trials
from circuitmatch.experiment import gaps
from circuitmatch.experiment.criteria import SOUND_CONTROL
from circuitmatch.experiment.estimate import share
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.models import Model
from circuitmatch.models.adjusting import Adjustment, Nearer, adjusted, reads_distances
from circuitmatch.models.edits import Edit, Patch
from circuitmatch.sites import Site, joined, names, site_set

POSITIONS = Site("pos")
_AMOUNTS = 3
_MOVABLE = 0.5
"""A control shows something only if it moves this share of the inputs."""
_OPENINGS = {
    "untrained positions": "Position ids past those of the short inputs do harm.",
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
        sample = _with_room(half.short.sample, half.reach)
        if sample is None:
            return Evidence.lacking("The inputs leave no room for a control.", control=0.0)
        far, control = (self.exact(half, sample, is_control) for is_control in (False, True))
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

    def exact(self, half: Half, sample: Sample, is_control: bool) -> Exact:
        """A long input has every id and distance up to its length, so each short one is moved by
        several amounts, and must be right under all."""
        rng = half.split.rng(self.how)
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


def _with_room(sample: Sample, reach: int) -> Sample | None:
    """Return inputs that can move within `reach` positions: these, or else their first halves."""
    if np.mean(gaps.room(sample, reach) > 0) >= _MOVABLE:
        return sample
    batch = sample.batch
    lengths = (batch.lengths + 1) // 2
    symbols = batch.symbols[batch.place < lengths[batch.sequence]]
    halves = sample.of(replace(batch, symbols=symbols, lengths=lengths))
    is_movable = gaps.room(halves, reach)[halves.answering] > 0
    return halves if is_movable.sum() >= _MOVABLE * len(batch) else None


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


@dataclass(frozen=True)
class Shortened:
    """The best way to run long inputs at short distances, and what it shows."""

    nearer: Nearer
    evidence: Evidence

    @property
    def suspect(self) -> Adjusted:
        return Adjusted("distances", self.nearer)


def shortened(half: Half) -> Shortened | None:
    """Return None if the model reads no distances, or runs only through hooks."""
    if not half.model.transformer or not reads_distances(half.model.transformer):
        return None
    options = nearer(half.reach, int(half.long.sample.batch.lengths.max()))
    found = (Shortened(x, Adjusted("distances", x).measure(half)) for x in options)
    return max(found, key=lambda x: x.evidence.share.value)


@dataclass(frozen=True, eq=False)
class EarlierEmbeddings(Suspect):
    """On long inputs, the embeddings of late positions are replaced by those of trained ones.

    The last `turn` of those come round again and again. With `sites`, only those read the
    replacement, since others may need the true position.
    """

    turn: int

    def measure(self, half: Half) -> Evidence:
        before = half.long.exact()
        repaired = half.long.exact_under(self._patch(half.long, half.reach)).mean()
        share = half.gain_by(half.contested.right_under(self._patch(half.contested, half.reach)))
        who = f" in the input of {joined(names(self.sites))}" if self.sites else ""
        text = (
            f"{_OPENINGS[self.kind]} With the embeddings from id {half.reach} on replaced by "
            f"earlier ones{who}, {share.value:.2f} of the errors go, and whole sequences go from "
            f"{before.mean():.2f} to {repaired:.2f} ({len(before)} inputs)."
        )
        figures = {"first": half.reach, "before": before.mean(), "repaired": repaired}
        return Evidence(share, figures, text)

    def _patch(self, trials: Trials, reach: int) -> Patch:
        scorer, batch = trials.scorer, trials.sample.batch
        cells = np.flatnonzero(batch.place >= reach)
        longest = batch.take(np.array([batch.lengths.argmax()]))
        table = scorer.model.run(longest, read=[POSITIONS], logits=False).activations[POSITIONS]
        places = np.maximum(reach - 1 - (reach - 1 - batch.place[cells]) % self.turn, 0)
        trained, own = (table[scorer.tensor(x)] for x in (places, batch.place[cells]))
        if not self.sites:
            return {POSITIONS: scorer.edit(cells, trained)}
        return {x: _reading(scorer, x, scorer.edit(cells, trained - own)) for x in self.sites}


def replacements(half: Half) -> Iterator[EarlierEmbeddings]:
    """Yield the shortest turn that keeps the program's period, and a long one for windows."""
    period = structure.period(half.long.sample.program)
    for turn in dict.fromkeys([period, max((half.reach - 1) // period, 1) * period]):
        yield EarlierEmbeddings("untrained positions", turn)


def readers(half: Half, stage: Stage) -> Iterator[EarlierEmbeddings]:
    """Yield the replacement for a blamed step's MLPs and values, and then for all that it reads."""
    owners = [x.owner or x for x in stage.sites if x.kind == "mlp" or x.owner]
    for kinds in ("v", "qkv") if any(x.kind == "head" for x in owners) else ("",):
        sites = [x for x in owners if x.kind == "mlp"]
        sites += [Site(kind, x.layer, x.head) for x in owners if x.kind == "head" for kind in kinds]
        if sites:
            yield replace(next(replacements(half)), step=stage.step, sites=site_set(sites))


@torch.no_grad()
def _reading(scorer: Scorer, site: Site, change: Edit) -> Edit:
    """Return the edit by which one site alone sees this added to the residual stream."""
    assert scorer.model.transformer
    block, passes = scorer.model.transformer.layers[site.layer], scorer.passes
    source = Site("post", site.layer - 1) if site.layer else Site("embed")
    if site.kind == "mlp" and not block.is_parallel:
        source = Site("mid", site.layer)
    old = passes.everywhere([source])[source].to(block.attn.q.weight.dtype)

    def output(x: Float[Tensor, "cell d_model"]) -> Float[Tensor, "cell d"]:
        if site.kind == "mlp":
            written = block.mlp(block.ln2(x))
            return written if block.ln2_post is None else block.ln2_post(written)
        every = getattr(block.attn, site.kind)(block.ln1(x))
        each = every.unflatten(1, (-1, scorer.model.width(site)))
        return each[:, site.head * each.shape[1] // block.attn.n_heads]

    moved = old + change.values[change.rows].to(old.dtype)
    every = torch.arange(len(old), device=old.device)
    return Edit((output(moved) - output(old)).float(), every, add=True)
