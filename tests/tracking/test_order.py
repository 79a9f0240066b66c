import pytest

from circuitmatch.tracking.order import natural_order, short_names

RUNS = [
    ["run/step20.pt", "run/step100.pt", "run/step1000.pt"],
    ["out/checkpoint-500", "out/checkpoint-1000", "out/checkpoint-10000"],
    ["r/init.pt", "r/step9.pt", "r/step10.pt", "r/final.pt"],
    ["gpt2_step500.pt", "gpt2_step1k.pt", "gpt2_step1.5k.pt", "gpt2_step2M.pt", "gpt2_final.pt"],
    ["loss=0.91-epoch=2.ckpt", "loss=0.32-epoch=9.ckpt", "loss=0.40-epoch=10.ckpt", "last.ckpt"],
    ["d32_loss0.493_it10.pth", "d32_loss0.020_it150.pth", "d32_loss0.000_it1500.pth"],
    ["0.9_20.pt", "0.5_100.pt", "0.1_300.pt"],
    ["epoch0.5.pt", "epoch1.0.pt", "epoch1.5.pt"],
    ["epoch1_step90.pt", "epoch2_step5.pt", "epoch2_step40.pt"],
    ["seed3/9/model.pt", "seed3/10/model.pt", "seed3/200/model.pt"],
    ["m.9", "m.10", "m.100"],
    ["d2_init.pt", "d2_9.pt", "d2_10.pt", "d2.pt"],
]


@pytest.mark.parametrize("names", RUNS, ids=lambda x: x[0])
@pytest.mark.parametrize("listed", [list, sorted, lambda x: x[::-1]])
def test_checkpoints_are_ordered_as_they_were_trained(names, listed):
    given = listed(names)
    assert [given[k] for k in natural_order(given)] == names


def test_names_with_no_numbers_keep_their_order():
    assert natural_order(["run1/early.pt", "run1/middle.pt", "run1/late.pt"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("names", "short"),
    [
        (["a/copy_step110", "a/copy_step120"], ["step110", "step120"]),
        (["r/5/model.pt", "r/10/model.pt"], ["5", "10"]),
        (["a/m.pt", "b/m.bin"], ["a/m.pt", "b/m.bin"]),
        (["only.pt"], ["only"]),
    ],
)
def test_labels_leave_out_what_all_names_share(names, short):
    assert short_names(names) == short
