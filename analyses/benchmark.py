"""Our speed beside the fastest peer's: one process, and the same batch, dtype and threads.

    python -m analyses.benchmark [--case NAME] [--models FOLDER] [--json] [--device D] [--threads N]

A case with a peer first checks that the two give the same results. `gpt2` downloads the model and
takes minutes. The cases of `analyses.waits` time whole analyses.
"""

import argparse
import contextlib
import json
import operator
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

import circuitmatch as cm
from analyses import peers, waits
from analyses.running import Row
from analyses.timing import timed
from circuitmatch.patching import sweep_sites
from circuitmatch.probes import StepProbe

EXAMPLES = Path(__file__).parent.parent / "examples"
SEQUENCES, LENGTH = 256, 64
TOLERANCE = 1e-4


def row(peer: str, peer_s: float, ours_s: float, **more: Any) -> Row:
    return {"peer": peer, "peer_s": peer_s, "ours_s": ours_s, "ratio": peer_s / ours_s, **more}


def gap(logits: torch.Tensor) -> torch.Tensor:
    return logits[..., 0] - logits[..., 1]


def heads(layers: int, n_heads: int, width: int, tokens: int, scored: int, device: str) -> Row:
    torch.manual_seed(0)
    shape = {"n_layer": layers, "n_head": n_heads, "n_embd": width, "vocab_size": tokens}
    config = GPT2Config.from_dict(
        shape | {"initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 0}
    )
    hf: Any = GPT2LMHeadModel(config)
    model = cm.load_model(hf.eval(), device)
    ids = torch.randint(tokens, (2, SEQUENCES, LENGTH))
    base, source = (
        cm.Batch.from_symbols(cm.Vocab.parse(f"0..{tokens - 1}"), list(x.numpy())) for x in ids
    )
    ours_s, ours = timed(
        lambda: sweep_sites(model, base, source, base.place >= LENGTH - scored, gap)
    )
    times = {}
    for name, sweep in peers.installed(hf.to(model.device)).items():
        on_device = ids.to(model.device)
        times[name], theirs = timed(
            partial(sweep, on_device[0], on_device[1], scored, lambda x: gap(x).mean())
        )
        np.testing.assert_allclose(
            theirs.flatten().cpu(), list(ours.values()), atol=TOLERANCE, err_msg=name
        )
    least = unavoidable(layers, n_heads, width, scored) / best_rate(model.device)
    best = min(times, key=times.__getitem__)
    return row(best, times[best], ours_s, peers=times, times_arithmetic=ours_s / least)


def unavoidable(layers: int, n_heads: int, d: int, scored: int) -> float:
    """Operations in the matrix products of a sweep that redoes nothing: one pass of the source,
    one of the base, and for each head what comes after it."""
    attention = LENGTH * (6 * d * d + 2 * LENGTH * d)
    rest = 18 * d * d
    # The last layer needs queries only where scored, and for few of them no keys or values.
    last = min(
        LENGTH * 4 * d * d + scored * (2 * d * d + 4 * LENGTH * d),
        scored * (6 * d * d + 4 * n_heads * LENGTH * d),
    )
    after = [
        (layers - 1 - n) * LENGTH * rest
        + max(layers - 2 - n, 0) * attention
        + last * (n < layers - 1)
        for n in range(layers)
    ]
    clean = after[0] + (attention if layers > 1 else last)
    return SEQUENCES * (2 * clean + n_heads * sum(x + scored * rest for x in after))


def best_rate(device: torch.device) -> float:
    """Operations a second in a large matrix product, by PyTorch's or NumPy's library."""
    x, y = torch.randn(2, 1_024, 1_024, device=device)
    pairs = [(x, y), *([(x.numpy(), y.numpy())] if x.is_cpu else [])]
    return 2 * 1_024**3 / min(timed(partial(operator.matmul, *pair))[0] for pair in pairs)


def gpt2(device: str) -> Row:
    name = "openai-community/gpt2"
    model, hf = cm.load_model(name, device), AutoModelForCausalLM.from_pretrained(name).eval()
    ours_s, result = timed(lambda: cm.analyze(model, EXAMPLES / "induction.crasp"))
    # As many tokens as the pairs that our scores are reported on.
    low, high = result.report.inputs.lengths
    ids = torch.randint(
        1_000,
        9_000,
        (2, result.report.settings["pairs"], low + high + 1),
        generator=torch.manual_seed(0),
    )
    on_device, sweeps = ids.to(model.device), peers.installed(hf.to(model.device))

    def run(peer: str, rows: slice) -> torch.Tensor:
        return sweeps[peer](on_device[0, rows], on_device[1, rows], 1, lambda x: gap(x).mean())

    # A full sweep takes minutes, so the peers compete on a few sequences.
    best = min(sweeps, key=lambda peer: timed(partial(run, peer, slice(2)))[0])
    peer_s, theirs = timed(partial(run, best, slice(None)))
    base, source = (cm.Batch.from_symbols(cm.Vocab.parse("0..50256"), list(x.numpy())) for x in ids)
    ours = sweep_sites(model, base, source, base.is_last, gap, ["L4H11", "L7H2"])
    np.testing.assert_allclose(
        [theirs[4, 11].item(), theirs[7, 2].item()], list(ours.values()), atol=TOLERANCE
    )
    sites = {step.name: step.sites for step in result.report.steps}
    return row(best, peer_s, ours_s, tokens=ids[0].numel(), sites=sites)


def probes(device: str) -> Row:
    """Estimators take NumPy arrays, so this case runs on the CPU."""
    rng = np.random.default_rng(0)
    sites = rng.normal(size=(5, 20_000, 64)).astype(np.float32)
    Y = (sites[0] @ rng.normal(size=(64, 150)) + rng.normal(size=(20_000, 150))).astype(np.float32)
    ours_s, ours = timed(lambda: [StepProbe().fit(X, Y).coef_ for X in sites])
    peer_s, theirs = timed(lambda: [Ridge(2.0).fit(X, Y).coef_ for X in sites])
    np.testing.assert_allclose(ours, theirs, atol=TOLERANCE)
    return row("scikit-learn", peer_s, ours_s)


def interpreter(device: str) -> Row:
    model, program = (
        cm.load_model(EXAMPLES / "unique_copy.pt", device),
        cm.load_program(EXAMPLES / "unique_copy.crasp"),
    )
    batch = cm.tasks.get("unique_copy").sample(1_000, (150, 150))
    ids = torch.from_numpy(batch.symbols).view(1_000, -1).to(model.device)
    ours_s, ours = timed(lambda: program.predict(batch))
    peer_s, _ = timed(lambda: [model.bridge(x).shape for x in ids.split(20)])
    np.testing.assert_array_equal(ours.reshape(1_000, -1)[:, 1:-1], ids[:, 153:].cpu())
    return row("forward pass", peer_s, ours_s)


CASES: dict[str, Callable[[str], Row]] = {
    "scale": partial(waits.growth, "sequences"),
    "pairs": partial(waits.growth, "pairs"),
    "file": partial(waits.growth, "file"),
    "steps": waits.steps,
    "process": partial(waits.process, waits.DEMO),
    "twelve-heads": partial(waits.process, waits.TWELVE_HEADS),
    "sort": waits.sorting,
    "heads-1layer": partial(heads, 1, 4, 256, 30, 1),
    "heads-4layer": partial(heads, 4, 4, 256, 30, 1),
    "heads-copy": partial(heads, 2, 1, 64, 154, LENGTH // 2),
    "probes": probes,
    "interpreter": interpreter,
    "gpt2": gpt2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="default: all")
    parser.add_argument("--models", type=Path, help="also time an analysis of each model there")
    parser.add_argument("--json", action="store_true", help="print one JSON list and nothing else")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows, cases = [], {x: CASES[x] for x in options.case or CASES}
    for name, task in waits.CHECKPOINTS.items() if options.models else ():
        cases[name] = partial(waits.analysis, options.models / name, task)
    for name, case in cases.items():
        with (
            threadpool_limits(options.threads),
            torch.no_grad(),
            contextlib.redirect_stdout(sys.stderr),
        ):
            try:
                rows.append({"case": name, **case(options.device)})
            except cm.CircuitMatchError as error:
                print(f"{name} was skipped: {error}")
                continue
        if not options.json:
            print(json.dumps(rows[-1]), flush=True)
    if options.json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
