"""Accelerators against the CPU: real ones where there are any, and always a simulated one."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_model

import circuitmatch as cm
from circuitmatch.mending import remedies
from circuitmatch.models import shortcut
from circuitmatch.models.devices import exact, pick_device, precision_notes, solved
from circuitmatch.patching import sweep_sites
from circuitmatch.sweep.workers import _devices
from circuitmatch.training import GUIDED, Recipe, train
from tests.conftest import ROOT
from tests.data.ordinary import models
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
        model.network.move(far.DEVICE)
        copies.clear()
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
        assert len(ours) >= 3
        np.testing.assert_allclose(ours, theirs, atol=0.03)
    # Answers and figures go to the host, and a few sequences' attention for the report.
    # The weights go too, once, to be hashed.
    weights = {x.shape for x in model.transformer.parameters()}
    # Operations and repairs are fitted on the host.
    early = copies[: max(counts["Writing steps"].values())]
    early += copies[counts["Scoring by length"][0] : max(counts["Probing"].values())]

    def tables(some):
        floats = (x for x in some if x.is_floating_point() and x.shape not in weights)
        return [x for x in floats if x.ndim == 2 and len(x) >= 20]

    assert found.heads.operation.equals(wanted.heads.operation) and found.report.diagnosis
    assert early and tables(copies) and not tables(early)
    # The model and its control each fetch answers and figures once a row, whatever its sites.
    stage = counts["Patching the other sites"]
    assert 0 < max(stage.values()) - min(stage.values()) < len(found.scores)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_repair_runs_on_the_device(device, monkeypatch):
    monkeypatch.setattr(remedies, "_STEPS", 25)
    monkeypatch.setattr(remedies, "_MOST_STEPS", 25)
    folder, settings = ROOT / "tests/data/ordinary/repeat", cm.Settings(pairs=32, sequences=200)
    module = models.repeat()
    load_model(module, folder / "model.safetensors")
    given = {x: folder / f"{x}.txt" for x in ("inputs", "longer")}
    with on(device, module) as (model, _):
        found = cm.repair(model, folder / "program.crasp", settings=settings, **given)
    table = found.remedies.set_index("remedy")
    assert table.exact_match["shorter distances"] > table.exact_match["as it is"] + 0.1
    assert table.steps["gaps and guidance"] == 25 and found.after


@pytest.mark.parametrize("device", DEVICES[1:])
def test_training_towards_a_program_runs_on_the_device(device):
    if not BACKENDS[device].is_available():
        pytest.skip(f"no {device} device")
    program = cm.decide("(ab)*").program
    found = train(program, replace(GUIDED, steps=400, eval_size=100), device, towards=program)
    assert min(found.training["accuracy"].values()) >= 0.95


def test_auto_follows_transformer_lens_on_mps_and_a_gpu_can_be_named(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRANSFORMERLENS_ALLOW_MPS", raising=False)
    assert (pick_device("auto").type, pick_device("mps").type) == ("cpu", "mps")
    monkeypatch.setenv("TRANSFORMERLENS_ALLOW_MPS", "1")
    assert pick_device("auto").type == "mps"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert pick_device("cuda:1") == torch.device("cuda", 1)
    assert (_devices("auto"), _devices("cuda:1")) == (["cuda:0", "cuda:1"], ["cuda:1"])
    with pytest.raises(cm.CircuitMatchError, match="finds 2 GPUs"):
        pick_device("cuda:2")


def test_work_on_the_cpu_starts_no_gpu(monkeypatch):
    real, asked = torch.random.fork_rng, []

    def watched(devices=None, **options):
        asked.append(devices)
        return real(devices, **options)

    monkeypatch.setattr(torch.random, "fork_rng", watched)
    recipe = Recipe(steps=1, eval_size=4, max_length=4)
    cm.load_model(train(cm.tasks.get("tomita1"), recipe, "cpu"), "cpu")
    cm.compile(cm.parse_program("A := Q_a"), device="cpu")
    assert len(asked) == 2 and all(x == [] for x in asked)


def test_training_leaves_the_choice_of_kernels_to_torch_off_the_cpu(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(
        torch.nn.utils, "clip_grad_norm_", lambda *_, foreach: chosen.append(foreach)
    )
    train(cm.tasks.get("tomita1"), Recipe(steps=1, eval_size=4, max_length=4), "cpu")
    assert chosen == [None]


def test_mps_solves_on_the_host(monkeypatch):
    class OnMps(torch.Tensor):
        device = torch.device("mps")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    monkeypatch.setattr(torch.Tensor, "to", lambda x, device: (x, device.type))
    x = torch.eye(3).as_subclass(OnMps)
    assert type(exact(x)) is torch.Tensor and exact(x).dtype == torch.float64
    (q, device), _ = solved(torch.linalg.qr, x)
    assert type(q) is torch.Tensor and device == "mps"


def test_running_out_of_memory_as_mps_reports_it_halves_the_pass(monkeypatch):
    model, real = cm.load_model(tiny(), "cpu"), shortcut.short_pass
    wanted = model.run(strings(0)).logits

    def limited(network, frame, *rest):
        if len(frame.lengths) > 1:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
        return real(network, frame, *rest)

    monkeypatch.setattr(shortcut, "short_pass", limited)
    torch.testing.assert_close(model.run(strings(0)).logits, wanted, atol=1e-4, rtol=0)


def test_tf32_is_noted(monkeypatch):
    assert not precision_notes(torch.device("cuda"))
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    assert "TF32" in precision_notes(torch.device("cuda"))[0]
