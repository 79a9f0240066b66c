"""Distributed alignment search (Geiger et al., arXiv 2303.02536) in the residual stream.

A learned subspace can fit what a model does not use (Sutter et al., arXiv 2507.08802), so the map
stays linear, and each score has a placebo and an untrained model beside it. TransformerLens'
`fit_das` swaps one position of each input, and a step has a value at all of them.
"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from circuitmatch.alignment.counterfactuals import Pairs
from circuitmatch.alignment.hypotheses import Steps
from circuitmatch.alignment.records import SubspaceRecord
from circuitmatch.alignment.scores import Bench
from circuitmatch.alignment.settings import TIE
from circuitmatch.alignment.writing import Writer
from circuitmatch.models import Model
from circuitmatch.models.outputs import aligned
from circuitmatch.patching.interchange import Patcher
from circuitmatch.probes.directions import Basis, Directions
from circuitmatch.sites import Site

RANKS = (1, 4, 16)
_UPDATES = 40
_TOKENS_PER_UPDATE = 512
_RATE = 0.3


def search(writer: Writer, steps: Steps) -> SubspaceRecord | None:
    """Site and basis come from two thirds of the selection pairs, and the rank from the rest."""
    experiment, seed = writer.experiment, writer.experiment.settings.seed
    models, pairs = experiment.models, experiment.chosen[0]
    unseen = pairs.origin % 3 == 0
    fitting, held = (pairs.take(np.flatnonzero(x)) for x in (~unseen, unseen))
    if not all(len(x) and x.counterfactual(steps).changed.any() for x in (fitting, held)):
        return None
    # The last stream is the logits in all but name.
    sites = models[0].sites_of("mid", "post")[:-1] or models[0].sites_of("post")
    probes = [Directions(model, writer.design(steps), sites) for model in models]
    first = Bench(models[0], fitting, [steps], seed).narrowed(probes[0].basis)
    first.prepare((site,) for site in sites)
    site = max(sites, key=lambda x: round(first.outcome((x,)).recovered[steps], 1))
    ranks = [rank for rank in RANKS if 2 * rank <= models[0].cfg.d_model] or [1]
    generator = torch.Generator().manual_seed(seed)
    random = torch.randn(models[0].cfg.d_model, max(ranks), generator=generator)
    random = torch.linalg.qr(random).Q.to(models[0].device)

    def learn(trainer: _Trainer, probe: Directions, rank: int) -> Basis:
        return trainer.learn(torch.cat([probe.basis(site), random], 1)[:, :rank])

    trainer, bench = (
        _Trainer(models[0], fitting, steps, site),
        Bench(models[0], held, [steps], seed),
    )
    bases = {rank: learn(trainer, probes[0], rank) for rank in ranks}
    scores = {
        r: bench.narrowed(partial(_always, x)).strict(steps, (site,)) for r, x in bases.items()
    }
    rank = min(r for r in ranks if scores[r] >= max(scores.values()) - TIE)
    untrained = learn(_Trainer(models[1], fitting, steps, site), probes[1], rank)
    trial = experiment.report.narrowed(partial(_always, bases[rank]), partial(_always, untrained))
    placebo = experiment.report.real.narrowed(partial(_always, random[:, :rank]))
    return SubspaceRecord(
        **dict(trial.record(steps, (site,))),
        rank=rank,
        by_rank=scores,
        placebo=placebo.plain(steps, placebo.outcome((site,))),
        is_answer=experiment.decides_answer(steps),
    )


def _always(basis: Basis, site: Site) -> Basis:
    return basis


class _Trainer:
    def __init__(self, model: Model, pairs: Pairs, steps: Steps, site: Site) -> None:
        self._site, self._readout = site, pairs.base.readout
        size = max(len(pairs) * _TOKENS_PER_UPDATE // len(pairs.base.batch.symbols), 2)
        self._batches = []
        for rows in np.array_split(np.arange(len(pairs)), max(len(pairs) // size, 1)):
            some = pairs.take(rows)
            new = some.counterfactual(steps)
            if new.changed.any():
                # Changed and unchanged positions weigh the same, as they do in the score.
                weights = sum(x / max(x.sum(), 1) for x in (new.changed, new.unchanged))
                arrays = new.predictions.toarray(), np.asarray(weights)
                wanted, weight = (torch.from_numpy(x).float().to(model.device) for x in arrays)
                patcher = Patcher(
                    model, some.base.batch, some.source.batch, some.paired, some.cells
                )
                self._batches.append((patcher, wanted, weight))

    @torch.enable_grad()
    def learn(self, start: Basis) -> Basis:
        free = torch.linalg.qr(start).Q.clone().requires_grad_()
        optimizer = torch.optim.Adam([free], _RATE / len(free) ** 0.5)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, _UPDATES)
        is_set = self._readout.mode == "set"
        criterion = F.binary_cross_entropy_with_logits if is_set else F.cross_entropy
        for update in range(_UPDATES):
            patcher, wanted, weight = self._batches[update % len(self._batches)]
            bases = partial(_always, torch.linalg.qr(free).Q)
            logits = aligned(self._readout, patcher.interchange((self._site,), bases))
            losses = criterion(logits, wanted, reduction="none").view(len(logits), -1).sum(1)
            (free.grad,) = torch.autograd.grad(losses @ weight, free)
            optimizer.step()
            schedule.step()
        return torch.linalg.qr(free.detach()).Q
