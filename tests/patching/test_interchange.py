import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.patching.ablation import mean_ablations
from circuitmatch.patching.interchange import Patcher
from tests.models.tiny import ARCHITECTURES, strings, tiny

BASE, SOURCE = strings(0), strings(1)
CELLS = np.arange(len(BASE.symbols))


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request):
    return cm.load_model(tiny(request.param), "cpu")


def sites(*names):
    return tuple(map(cm.Site.parse, names))


def test_patching_a_run_with_itself_changes_nothing(model):
    same, other = (Patcher(model, BASE, x, CELLS, CELLS) for x in (BASE, SOURCE))
    clean = same.interchange(())
    for site in model.sites_of("embed", "q", "k", "v", "kv", "head", "mlp", "post"):
        assert np.array_equal(same.interchange((site,)), clean), site
        assert (other.interchange((site,)) - clean).abs().max() > 1e-3, site


def test_patching_the_whole_stream_gives_the_sources_logits(model):
    patcher = Patcher(model, BASE, SOURCE, CELLS, CELLS)
    for site in model.sites_of("embed", "mid", "post"):
        wanted = model.run(SOURCE).logits
        np.testing.assert_allclose(patcher.interchange((site,)), wanted, atol=1e-4)


def test_patching_all_that_a_head_reads_is_patching_the_head(model):
    patcher = Patcher(model, BASE, SOURCE, CELLS, CELLS)
    read, written = (patcher.interchange(x) for x in (sites("L1H1.q", "L1H1.kv"), sites("L1H1")))
    np.testing.assert_allclose(read, written, atol=1e-4)


def test_writing_the_sources_activation_is_interchange(model):
    (site,) = head = sites("L0H1")
    patcher = Patcher(model, BASE, SOURCE, CELLS, CELLS)
    old, new = (model.run(x, read=head).activations[site] for x in (BASE, SOURCE))
    for values, add in ((new, False), (new - old, True)):
        written = patcher.write(head, CELLS, values, add)
        np.testing.assert_allclose(written, patcher.interchange(head), atol=1e-4)


def test_mean_ablation_keeps_only_the_current_token(model):
    (site,) = head = sites("L1H0")
    edits = mean_ablations(model, head, SOURCE, BASE)
    values = model.run(BASE, read=head, edits=edits).activations[site]
    assert len(torch.unique(values, dim=0)) == len(np.unique(BASE.symbols))
