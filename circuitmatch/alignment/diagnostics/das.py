"""Distributed alignment search (Geiger et al., arXiv 2303.02536) in the residual stream.

A learned subspace can fit what a model does not use (Sutter et al., arXiv 2507.08802), so the map
stays linear, each score has a placebo and an untrained model beside it, and none enters a verdict.
TransformerLens' `fit_das` swaps one position of each input, and a step has a value at all of them.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from circuitmatch.alignment.search.racing import first_of_best
from circuitmatch.experiment.hypothesis import Location, Subspace, Variable
from circuitmatch.experiment.iia import is_testable, score_record
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.experiment.interventions import patch
from circuitmatch.experiment.split import Selection
from circuitmatch.models.devices import solved
from circuitmatch.models.outputs import aligned
from circuitmatch.records.scores import SubspaceRecord

Basis = Float[Tensor, "d rank"]

RANKS = (1, 4, 16)
_UPDATES = 40
_BATCHES = 4
_TOKENS_PER_UPDATE = 768
_RATE = 0.3


def search(split: Selection, test: Experiment, variable: Variable) -> list[SubspaceRecord]:
    """Return the score on the test split of the subspace that the selection split gives, if any."""
    if not is_testable(test.counterfactuals(variable.steps, variable.location.context)):
        return []
    if not (chosen := _choose(split, test.pairs, variable)):
        return []
    rank, best, control, placebo = chosen
    data = test.data(best)
    (real,), (untrained,) = test.outcomes([best]), test.outcomes([control], control=True)
    record = SubspaceRecord(
        **dict(score_record(data, best.steps, best.location, real, untrained)),
        rank=rank,
        placebo=test.iias([placebo])[placebo],
        is_answer=not np.any(data.valid & (data.answers != data.moved_answers)),
    )
    return [record]


def _choose(
    split: Selection, pairs: int, variable: Variable
) -> tuple[int, Variable, Variable, Variable] | None:
    """Learn a basis on parts of the split, and choose its rank on all of it.

    Return the rank, and subspaces of that rank: the model's, its control's, and a random one.
    """
    model, pool, selection = split.model, split.sample, Experiment(split, pairs)
    # The last stream is the logits in all but name.
    streams = model.sites_of("mid", "post")[:-1] or model.sites_of("post")
    options = [Variable(variable.steps, Location((x,), variable.location.context)) for x in streams]
    size = max(int(_TOKENS_PER_UPDATE / pool.batch.lengths.mean()), 2)
    starts = np.arange(0, 4 * size * _BATCHES, _BATCHES)
    parts = (pool.take(np.unique((starts + k) % len(pool.batch))) for k in range(_BATCHES))
    batches = [Experiment(split.on(x), size) for x in parts if len(x.answered)]
    batches = [x for x in batches if x.data(options[0]).changed.any()]
    if not batches or not selection.can_test(options[0]):
        return None
    moved = dict(zip(options, selection.outcomes(options), strict=True))
    whole = max(options, key=lambda x: round(float(moved[x].effects.sum()), 1))
    ranks = [rank for rank in RANKS if 2 * rank <= model.cfg.d_model] or [1]
    generator = torch.Generator().manual_seed(split.settings.seed)
    random = torch.randn(model.cfg.d_model, max(ranks), generator=generator).to(model.device)
    scores = selection.iias(_learned(batches, whole, random[:, :rank], False) for rank in ranks)
    best = first_of_best(scores)
    rank = ranks[list(scores).index(best)]
    start = random[:, :rank]
    return rank, best, _learned(batches, whole, start, True), _within(whole, start)


def _within(variable: Variable, span: Basis) -> Variable:
    basis = solved(torch.linalg.qr, span)[0][None]
    return replace(
        variable, location=replace(variable.location, subspace=Subspace(basis, basis.mT))
    )


@torch.enable_grad()
def _learned(
    batches: list[Experiment], variable: Variable, start: Basis, control: bool
) -> Variable:
    free = solved(torch.linalg.qr, start)[0].clone().requires_grad_()
    optimizer = torch.optim.Adam([free], _RATE / len(free) ** 0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, _UPDATES)
    readout = batches[0].sample.readout
    criterion = F.binary_cross_entropy_with_logits if readout.mode == "set" else F.cross_entropy
    for update in range(_UPDATES):
        batch = batches[update % len(batches)]
        data, scorer = batch.data(variable), batch.scorer(control)
        # Each stratum weighs the same, as it does in the score.
        weights = np.sum([x / max(x.sum(), 1) for x in data.strata], axis=0)
        wanted, weight = (
            scorer.tensor(x.astype(np.float32)) for x in (data.predictions.toarray(), weights)
        )
        edits = patch(scorer, (data.interchanges[0], _within(variable, free).location))
        logits = aligned(readout, scorer.passes.run(edits=edits).logits)
        losses = criterion(logits, wanted, reduction="none").view(len(logits), -1).sum(1)
        # The cells that are set may be unable to reach an answer from a late stream.
        (free.grad,) = torch.autograd.grad(losses @ weight + 0 * free.sum(), free)
        optimizer.step()
        schedule.step()
    return _within(variable, free.detach())
