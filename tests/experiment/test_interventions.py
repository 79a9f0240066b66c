"""The model's side of an intervention, on every architecture."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.sample import Sample
from circuitmatch.experiment.counterfactuals import Interchange
from circuitmatch.experiment.hypothesis import Location, Subspace
from circuitmatch.experiment.interventions import attributions, patch, patched
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.sources import Sampler
from tests.models.tiny import ARCHITECTURES, VOCAB, strings, tiny

TEXT = "P := #[j = i - 1] Q_0 >= 1\npredict 0 when P\npredict 1 when not P\nscore token where true"
PROGRAM = cm.parse_program(TEXT).with_vocab(VOCAB)
BASE, SOURCE = (Sample(PROGRAM, Readout.of(PROGRAM, 6), strings(seed)) for seed in (0, 1))
CELLS = np.arange(len(BASE.batch.symbols))


@pytest.fixture(scope="module", params=ARCHITECTURES)
def base(request):
    return Scorer(cm.load_model(tiny(request.param), "cpu"), BASE)


def at(*names, subspace=None):
    return Location(tuple(map(cm.Site.parse, names)), subspace=subspace)


def logits(base, *swaps):
    return base.passes.run(edits=patch(base, *swaps)).logits


def swap(source=SOURCE, cells=CELLS):
    return Interchange(("P",), source, cells)


def test_patching_a_run_with_itself_changes_nothing(base):
    clean = logits(base)
    for site in base.model.sites_of("embed", "q", "k", "v", "kv", "head", "mlp", "post"):
        np.testing.assert_allclose(logits(base, (swap(BASE), at(site))), clean, atol=1e-5)
        assert (logits(base, (swap(), at(site))) - clean).abs().max() > 1e-3, site


def test_patching_the_whole_stream_gives_the_sources_logits(base):
    wanted = base.model.run(SOURCE.batch).logits
    for site in base.model.sites_of("embed", "mid", "post"):
        np.testing.assert_allclose(logits(base, (swap(), at(site))), wanted, atol=1e-4)


def test_patching_all_that_a_head_reads_is_patching_the_head(base):
    read, written = (logits(base, (swap(), x)) for x in (at("L1H1.q", "L1H1.kv"), at("L1H1")))
    np.testing.assert_allclose(read, written, atol=1e-4)


def test_a_source_cell_may_lie_anywhere(base):
    cells = np.where(CELLS % 3 == 0, CELLS[::-1], -1)
    found, theirs = (
        logits(base, (swap(cells=cells), at("L1.post"))),
        base.model.run(SOURCE.batch),
    )
    np.testing.assert_allclose(found[cells >= 0], theirs.logits[cells[cells >= 0]], atol=1e-4)
    np.testing.assert_allclose(found[cells < 0], logits(base)[cells < 0], atol=1e-4)


def test_two_subspaces_of_one_site_take_their_own_sources(base):
    site, width = cm.Site.parse("L0H0"), base.model.cfg.d_head
    skew = torch.eye(width) + 0.3 * torch.rand(width, width, generator=torch.manual_seed(0))
    read, write = skew[None], torch.linalg.inv(skew)[None]
    halves = [
        at(site, subspace=Subspace(read[..., x], write[:, x])) for x in (slice(3), slice(3, 99))
    ]
    edits = patch(base, (swap(), halves[0]), (swap(cells=CELLS[::-1].copy()), halves[1]))
    theirs = Scorer(base.model, SOURCE).activations(site, CELLS)
    wanted = torch.cat([(theirs @ skew)[:, :3], (theirs @ skew).flip(0)[:, 3:]], 1)
    np.testing.assert_allclose(edits[site].values[edits[site].rows] @ skew, wanted, atol=1e-4)


def test_attribution_patching_is_the_slope_of_patching(base):
    sampler = Sampler(BASE, 16, np.random.default_rng(0))
    data, site = sampler.single(("P",), (), np.random.default_rng(0)), cm.Site.parse("L0H1")
    for model in (base.model, replace(base.model, shortcuts=False)):
        own = Scorer(model, sampler.base)
        (edit,) = patch(own, (data.interchanges[0], at(site))).values()
        nudges = [{site: replace(edit, share=torch.tensor(x))} for x in (-0.01, 0.01)]
        less, more = (x.effects.sum() for x in patched(own, [data, data], nudges))
        slope = attributions(own, data, (site,))[site]
        assert slope and slope == pytest.approx((more - less) / 0.02, rel=0.05)
