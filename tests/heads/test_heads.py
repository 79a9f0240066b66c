"""What the heads do. Each account of a trained model is checked again with plain torch hooks."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import circuitmatch as cm
from analyses.programs import strings
from circuitmatch.compiler import Disguise
from circuitmatch.report import explaining
from tests.conftest import ROOT

OWN = ROOT / "tests/data/own"
SETTINGS = cm.Settings(pairs=64, sequences=300)
RECENT = """vocab w r i 0 1 <bos>
ONE := #[j = i - 1] Q_1 >= 1
predict 1 when ONE
predict 0 when not ONE
score token where Q_r"""


def kept_by_hand(folder, sequences, scored, layer, head, pattern):
    """The share of sequences whose answers stay when a head attends by `pattern(ids, own)`."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    if model.config.model_type == "llama":
        attention = model.model.layers[layer].self_attn
        source, target = attention.v_proj, attention.o_proj
    else:
        attention = model.transformer.h[layer].attn
        source, target = attention.c_attn, attention.c_proj
    width, seen, kept = model.config.hidden_size, {}, []
    size = width // model.config.num_attention_heads
    own = slice(head * size, (head + 1) * size)

    def replace(module, arguments):
        outputs = arguments[0].clone()
        outputs[0, :, own] = seen["pattern"] @ seen["values"][0, :, -width:][:, own]
        return (outputs,)

    source.register_forward_hook(lambda module, arguments, x: seen.update(values=x))
    for ids in map(torch.tensor, sequences):
        before = model(ids[None], output_attentions=True)
        weights = pattern(ids, before.attentions[layer][0, head]).float().tril()
        seen["pattern"] = weights / weights.sum(1, keepdim=True)
        with target.register_forward_pre_hook(replace):
            after = model(ids[None]).logits
        kept.append((after.argmax(2) == before.logits.argmax(2))[0, scored(ids)].all())
    return torch.stack(kept).float().mean()


def rows(folder, vocab, n=60):
    lines = (folder / "inputs.txt").read_text().splitlines()[:n]
    return [[vocab.split().index(x) for x in line.split()] for line in lines]


def back(k):
    return lambda ids, own: torch.eye(len(ids))[(torch.arange(len(ids)) - k).clamp(0)]


def test_the_latest_write_lies_outside_crasp():
    folder = OWN / "flipflop"
    result = cm.analyze(
        folder, cm.parse_program(RECENT), inputs=folder / "inputs.txt", settings=SETTINGS
    )
    heads = result.heads.set_index("site")
    assert heads.operation["L0H0"] == "#[j = i - 1] Q[a]" and heads.in_crasp["L0H0"]
    assert heads.reads["L1H0"] == "the latest of the positions just after w or r"
    assert not heads.in_crasp["L1H0"] and (heads.kept >= 0.9).all() and (heads.control < 0.8).all()
    assert "outside C-RASP" in explaining.head(result.report.heads[1])

    def nth_latest(n):
        def pattern(ids, own):
            written = (ids.roll(1) <= 1).cumsum(0) * (ids.roll(1) <= 1)
            wanted = (written.cummax(0).values - n).clamp(1)
            return torch.where((ids == 1)[:, None], written[None] == wanted[:, None], own)

        return pattern

    given = folder, rows(folder, "w r i 0 1 <bos>"), lambda ids: ids == 1
    assert (
        kept_by_hand(*given, 1, 0, nth_latest(0))
        >= 0.95
        > kept_by_hand(*given, 1, 0, nth_latest(1))
    )
    assert kept_by_hand(*given, 0, 0, back(1)) >= 0.95 > kept_by_hand(*given, 0, 0, back(2))


def test_abc_counts_by_token_and_divides_by_the_position():
    folder = OWN / "abc"
    given = {"inputs": folder / "inputs.txt", "longer": folder / "longer.txt"}
    result = cm.analyze(folder, folder / "program.crasp", settings=SETTINGS, **given)
    assert result.heads.operation.tolist() == ["#[j <= i] Q[a]"] * 2
    found = result.report.diagnosis
    assert (found.outcome, found.exact_match) == ("fails", 0) and found.by_length[
        -1
    ].agreement > 0.9
    # It needs every token at its own id, so no shift or gap has a sound control.
    assert found.confirmed_causes == []

    def even_by_token(ids, own):
        same = (ids[:, None] == ids).float()
        return own @ same / (torch.ones_like(own).tril() @ same).clamp(1)

    given = folder, rows(folder, "a b c <bos> <eos> <pad>"), lambda ids: (ids == 1) | (ids == 2)
    for head in (0, 1):
        assert kept_by_hand(*given, 0, head, even_by_token) >= 0.9
        assert kept_by_hand(*given, 0, head, back(0)) < 0.5


@pytest.mark.slow
def test_interleaving_is_read_by_a_period_only_in_the_model_that_generalizes(shared):
    task = cm.tasks.get("bin_majority_interleave")
    batch = task.sample(40, (12, 48))
    sequences = [batch.row(n).tolist() for n in range(len(batch))]

    def every(period):
        def pattern(ids, own):
            place = torch.arange(len(ids))
            return own * ((place[:, None] - place) % period == 0) + 1e-12

        return pattern

    def scored(ids):
        return ((ids == 3).cumsum(0) > 0) & (ids != 4)

    settings = cm.Settings(pairs=48, sequences=128, lengths=(12, 24))
    for name, is_periodic in (("generalizes", True), ("fails", False)):
        folder = shared / f"data/models/interleave_{name}"
        head = cm.validate(folder, task.program, {"DONE": ["L0H0"]}, settings=settings).heads.iloc[
            0
        ]
        assert (head.reads == "positions with (i - j) % 3 == 0") == is_periodic
        assert (kept_by_hand(folder, sequences, scored, 0, 0, every(3)) >= 0.9) == is_periodic


def test_brackets_are_counted_though_parity_gives_the_same_answers(shared, example):
    result = cm.analyze(shared / "data/models/d2", example("d2_parity"), settings=SETTINGS)
    (head,) = result.report.heads
    assert (head.site, head.operation) == ("L0H0", "#[j <= i] Q[a]") and head.kept >= 0.9


@pytest.mark.parametrize(
    ("count", "reads"),
    [
        ("#[j = i - 3] Q_a", "j = i - 3"),
        ("#[j <= i, j >= i - 2] Q_a", "a window, 0 to 2 positions back"),
        ("#[j = i - 11] Q_a", "j = i - 11"),
        ("#[j <= i - 2, j >= i - 10] (Q_a) - 2", "a window, 2 to 10 positions back"),
        ("#[j <= i] Q_a - #[j <= i] Q_b", "the whole prefix"),
    ],
)
def test_a_compiled_head_is_read_and_a_decoy_is_left_out(count, reads):
    lines = "predict a when C >= 1\npredict b when C < 1\nscore token where not Q[<bos>]"
    program = cm.parse_program(f"vocab a b c <bos>\nC := {count}\n{lines}")
    model = cm.compile(program, 32, Disguise(1, rotate=True, decoys=1, share_heads=True))
    (head,) = cm.analyze(model, program, settings=SETTINGS).report.heads
    assert (head.reads, head.in_crasp, head.kept) == (reads, True, 1)
    assert head.site in model.truth["C"] and head.control < 0.5


@pytest.mark.parametrize("modulus", [5, 7, 11])
def test_a_head_that_reads_by_any_period_is_described(modulus):
    count = f"#[j <= i] (Q_a and j % {modulus} == 2)"
    lines = "predict a when C >= 1\npredict b when C < 1\nscore token where not Q[<bos>]"
    program = cm.parse_program(f"vocab a b c <bos>\nC := {count}\n{lines}")
    inputs = strings(program.vocab, 300, 0, 46)
    (head,) = cm.describe_heads(
        cm.compile(program, 48), inputs=inputs, where="not Q[<bos>]", settings=SETTINGS
    ).itertuples()
    assert f"j % {modulus} == " in head.operation and head.in_crasp
    assert head.kept == 1 and head.control < 0.5


def test_a_head_that_no_operation_fits_is_not_described(example):
    model = cm.load_model(ROOT / "examples/unique_copy.pt", "cpu").shuffled(1)
    with torch.no_grad():
        for block in model.bridge.blocks:
            block.attn.W_Q.mul_(30)
    settings = cm.Settings(pairs=16, sequences=64, lengths=(8, 12))
    heads = cm.analyze(model, example("unique_copy"), settings=settings).report.heads
    assert heads and all(x.operation == "not described" and x.in_crasp is None for x in heads)
    assert all(x.closest and x.kept < 0.9 for x in heads)


def test_induction_is_not_taken_for_a_copy_by_position_where_sep_is_scored(trained):
    # On real inputs the two are the same, and at <sep> only the copy is one operation.
    previous, induction = cm.describe_heads(trained("unique_copy")).itertuples()
    assert previous.operation == "#[j = i - 1] Q[a]"
    assert induction.in_crasp and induction.kept > 0.95 > 0.05 > induction.control
    assert "positions just after the current token (after <sep>)" in induction.reads
