"""Accelerators against the CPU: real ones where there are any, and always a simulated one."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import circuitmatch as cm
from circuitmatch.patching import sweep_sites
from tests.models import far
from tests.models.tiny import ARCHITECTURES, strings, tiny

BACKENDS = {"cuda": torch.cuda, "mps": torch.backends.mps}
DEVICES = ["simulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in BACKENDS)]
SETTINGS = cm.Settings(pairs=160, sequences=384, lengths=(1, 16))


@contextmanager
def on(device, source):
    """The model there, and what a simulated device has copied to the host."""
    if device in BACKENDS:
        if not BACKENDS[device].is_available():
            pytest.skip(f"no {device} device")
        yield cm.load_model(source, device), []
        return
    model = cm.load_model(source, "cpu")
    with far.simulated() as copies:
        model.bridge.to(far.DEVICE, print_details=False)
        yield replace(model), copies


def test_the_simulated_device_keeps_a_gpus_rules():
    with far.simulated() as copies:
        x = torch.ones(3).to(far.DEVICE)
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(3)
        with pytest.raises((RuntimeError, TypeError)):
            x.numpy()
        assert float((2 * x).sum()) == 6 and len(copies) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_sweep_copies_to_the_host_once(device, kind):
    def sweep(model):
        base, source = strings(0), strings(1)
        return sweep_sites(model, base, source, base.place > 1, lambda x: x[:, 0], model.sites)

    wanted = sweep(cm.load_model(tiny(kind), "cpu"))
    with on(device, tiny(kind)) as (model, copies):
        found = sweep(model)
    np.testing.assert_allclose(list(found.values()), list(wanted.values()), atol=1e-3)
    assert len(copies) == (device == "simulated")


@pytest.mark.parametrize("device", DEVICES)
def test_an_analysis_keeps_activations_and_logits_on_the_device(device, examples, trained):
    program, counts = examples / "bin_majority.crasp", {}
    wanted = cm.analyze(trained("bin_majority"), program, settings=SETTINGS)
    with on(device, examples / "bin_majority.pt") as (model, copies):

        def progress(stage, done, total):
            counts.setdefault(stage, {})[done] = len(copies)

        found = cm.analyze(model, program, settings=SETTINGS, progress=progress)
    assert list(found.steps.verdict) == list(wanted.steps.verdict) == ["implemented"] * 3
    for table in ("scores", "probes", "writing"):
        ours, theirs = (getattr(x, table).score for x in (found, wanted))
        np.testing.assert_allclose(ours, theirs, atol=0.03)
    # Answers and figures go to the host, and a few sequences' attention for the report.
    # The weights go too, once, to be hashed.
    weights = {x.shape for x in model.bridge.parameters()}
    tables = [x for x in copies if x.is_floating_point() and x.ndim == 2 and x.shape not in weights]
    assert tables and max(map(len, tables)) < 20
    # The model and its control each fetch answers and figures once a row, whatever its sites.
    stage = counts["Patching the other sites"]
    assert 0 < max(stage.values()) - min(stage.values()) < len(found.scores)
