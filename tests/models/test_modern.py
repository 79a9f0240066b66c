"""Today's attention in users' own modules, against themselves under plain torch hooks."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import circuitmatch as cm
from circuitmatch.errors import ModelError
from circuitmatch.models import Edit
from tests.conftest import slow
from tests.models import far, modern
from tests.models.modern import KINDS, Modern
from tests.models.styles import made
from tests.models.test_modules import BASE, SOURCE, batch
from tests.models.test_shortcuts import SCORED, swapped
from tests.models.test_shortcuts import SOURCE as RAGGED

CELLS = torch.arange(BASE.numel())


@cache
def loaded(kind):
    module = made(Modern, **KINDS[kind]).eval().requires_grad_(False)
    return module, cm.load_model(module, "cpu")


def assert_close(ours, theirs):
    torch.testing.assert_close(ours.detach().view(theirs.shape), theirs, atol=1e-4, rtol=1e-6)


def swapping(part, register, replaced):
    """A hook that keeps what the source gives, and then puts a part of it into the base."""
    kept = []

    def hook(_, arguments, output=None):
        kept.append(arguments[0] if output is None else output)
        new = kept[-1].clone()
        new[replaced] = kept[0][replaced]
        return new

    return kept, getattr(part, register)(hook)


CHIEF = [
    *("alibi", "a table by distance", "a long window in one layer", "RMSNorm on queries and keys"),
    *("queries by log position", "scores by log length", "narrow values", "an MLP as the output"),
    *("a logit at -inf", "LeakyReLU", "the identity as the MLP", "width 2", "all at once"),
]


@pytest.mark.parametrize("kind", [*CHIEF, *slow(*(x for x in KINDS if x not in CHIEF))])
def test_logits_a_patched_head_and_a_patched_pattern_are_the_modules_own(kind):
    module, model = loaded(kind)
    plain, layer, size = module(BASE), module.stack[0], model.cfg.d_value
    assert model.transformer and model.parity < 1e-4
    assert_close(model.run(batch(BASE)).logits, plain)

    second = (..., slice(size, 2 * size))
    with swapping(layer.o, "register_forward_pre_hook", second)[1]:
        wanted = [module(ids) for ids in (SOURCE, BASE)][1]
    values = model.run(batch(SOURCE), read=["L0H1"]).activations["L0H1"]
    assert_close(model.run(batch(BASE), edits={"L0H1": Edit(values, CELLS)}).logits, wanted)
    assert (wanted - plain)[..., :5].abs().max() > 1e-3

    patterns, handle = swapping(layer.softmax, "register_forward_hook", (slice(None), 1))
    with handle:
        wanted = [module(ids) for ids in (SOURCE, BASE)][1]
    theirs = model.attention(batch(SOURCE), ["L0H1"])["L0H1"]
    assert_close(theirs, patterns[0][:, 1])

    def patch(pattern, hook):
        return torch.cat([pattern[:, :1], theirs[:, None], pattern[:, 2:]], 1)

    hooks = [("blocks.0.attn.hook_pattern", patch)]
    assert_close(model.bridge.run_with_hooks(BASE, fwd_hooks=hooks), wanted)
    assert (wanted - plain)[..., :5].abs().max() > 1e-3


EVERY_SITE = ["all at once", "scores by log length", "norms on both sides"]


@pytest.mark.parametrize("kind", [*EVERY_SITE, *slow(*(x for x in KINDS if x not in EVERY_SITE))])
def test_resumed_passes_at_a_few_cells_equal_the_hooks(kind):
    model = loaded(kind)[1]
    hooked = replace(model, shortcuts=False)
    sets = [(), *((x,) for x in hooked.sites if x.head == 0)]
    for scored in (SCORED["some"], SCORED["one each"]):
        ours, theirs = (torch.stack(swapped(x, RAGGED, scored, sets)) for x in (model, hooked))
        assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"scores": modern.alibi, "first": {"scores": modern.window(700)}},
        {"scores": lambda x: x * max(1, math.log(x.shape[-1] + 1, 40))},
    ],
)
def test_a_module_with_no_limit_is_right_on_long_inputs(options):
    module = made(Modern, context=None, **options).eval().requires_grad_(False)
    model = cm.load_model(module, "cpu")
    assert model.cfg.n_ctx == 2_048
    for length in (39, 41, 900):
        ids = torch.randint(6, (1, length), generator=torch.Generator().manual_seed(1))
        assert_close(model.run(batch(ids)).logits, module(ids))


def test_a_module_that_picks_its_own_kernel():
    module = made(Modern, **modern.OWN_KERNEL).requires_grad_(False)
    assert_close(cm.load_model(module).run(batch(BASE)).logits, module(BASE))


def only_when_long(x):
    """No tensor operation shows this, so only the comparison of logits can."""
    return x + 0.02 * (x.shape[1] == 48)


@pytest.mark.parametrize("held", [-1e4, -1e30, -torch.inf])
def test_a_logit_that_is_ruled_out_hides_no_misfit(held):
    module = made(Modern, last=lambda x: modern.ruled_out(held)(only_when_long(x)))
    with pytest.raises(ModelError, match=r"on 48 tokens the logits differ by 0\.02"):
        cm.load_model(module)


def test_a_logit_at_minus_infinity_leaves_every_figure_finite(small):
    program = cm.parse_program(
        "vocab 0 1 <bos> <sep> <eos> <pad>\nC := #[j <= i] Q_0\npredict 1 when C > 1"
    )
    model = loaded("a logit at -inf")[1]
    assert model.run(batch(BASE)).logits[:, 5].isneginf().all()
    text = cm.analyze(model, program, settings=small).report.model_dump_json()
    assert "NaN" not in text and "Infinity" not in text


class Body(Modern):
    def forward(self, ids):
        return self.norm(self.stack(self.table(ids[:, :48])))


class Forbidding(Modern):
    def forward(self, ids):
        return super().forward(ids) - 1e4 * F.one_hot(ids, 6)


class TalkingHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, scores):
        return self.mix(scores.movedim(1, -1)).movedim(-1, 1)


def overflowing():
    module = Modern(norm=lambda _: nn.Identity())
    module.table.weight.data *= 1e25
    return module


def one_token():
    module = Modern()
    module.table = nn.Embedding(1, 16)
    return module


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (Body, "hidden states of width 16 and not logits, and readout is never run"),
        (lambda: Modern(scores=TalkingHeads), "stack.0 .* further product with the input"),
        (lambda: Modern(scores=lambda x: x.clamp(-3, 3)), "other than a softmax"),
        (lambda: Modern(activation=lambda x: x.cumsum(1).relu()), "mixes positions|an MLP"),
        (lambda: Modern(layers=0), "no attention"),
        (Forbidding, "uses the ids again after attention"),
        (overflowing, "overflow"),
        (one_token, "only one token"),
    ],
)
def test_what_is_no_causal_transformer_is_refused_with_its_cause(build, cause):
    with pytest.raises(ModelError, match=cause):
        cm.load_model(made(build))


class KeepsItsDevice(Modern):
    def __init__(self, device="cpu"):
        super().__init__()
        self.device, self.fade = device, torch.linspace(1, 2, 48, device=device)

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=self.device)
        x = self.table(ids.to(self.device)) + self.fade[places, None].cos() * self.norm.weight
        return self.readout(self.stack(x))


def test_a_module_that_keeps_a_gpu_as_an_attribute():
    module = made(KeepsItsDevice).requires_grad_(False)
    wanted = module(BASE)
    with far.simulated():
        module.device, module.fade = far.DEVICE, module.fade.to(far.DEVICE)
        model = cm.load_model(module.to(far.DEVICE), "cpu")
    assert_close(model.run(batch(BASE)).logits, wanted)
    assert module.fade.device == far.DEVICE


def test_a_file_that_builds_its_module_on_a_gpu(tmp_path):
    module = made(KeepsItsDevice).requires_grad_(False)
    torch.save(module.state_dict(), tmp_path / "m.pt")
    (tmp_path / "m.py").write_text(
        "from tests.models.test_modern import KeepsItsDevice\n"
        "def build():\n    return KeepsItsDevice('cuda').to('cuda').cuda()"
    )
    model = cm.load_model(tmp_path / "m.pt", "cpu", module=f"{tmp_path / 'm.py'}:build")
    assert_close(model.run(batch(BASE)).logits, module(BASE))


def test_a_hook_that_was_left_on_is_named_and_counts():
    module = made(Modern).requires_grad_(False)
    module.stack[1].o.register_forward_pre_hook(lambda _, x: F.pad(x[0][..., 4:], (4, 0)))
    model = cm.load_model(module)
    assert "hooks left on it, at stack.1.o" in model.notes[0]
    assert_close(model.run(batch(BASE)).logits, module(BASE))
