"""Wording that the terminal and the page share."""

import re
from collections.abc import Sequence

from circuitmatch.experiment.criteria import PASSES
from circuitmatch.records.base import Interval
from circuitmatch.records.behaviour import Mismatch
from circuitmatch.records.report import Report, StepRecord
from circuitmatch.sites import counted, joined


def number(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}".replace("-0.00", "0.00")


def span(interval: Interval | None) -> str:
    return "" if interval is None else f"[{interval[0]:.2f}, {interval[1]:.2f}]"


def with_interval(value: float | None, interval: Interval | None) -> str:
    return f"{number(value)} {span(interval)}".strip()


def where(step: StepRecord) -> str:
    """Say where a step is, or where it came closest. Past three sites, they are counted."""
    sites = step.sites or step.tested_at
    if not sites:
        return "–"
    listed = counted(sites, 3)
    if step.ranks:
        size = sum(step.ranks.values())
        listed += f" ({size:,} direction{'s' if size > 1 else ''})"
    elif step.in_subspace:
        listed += " (a subspace)"
    if step.context:
        listed += f", given {' and '.join(step.context)}"
    return listed if step.sites else f"closest: {listed}"


def company(step: StepRecord) -> str:
    """Name the other steps that a step's score is for, if it is that of a variable of several."""
    return f", with {', '.join(step.tested_with)}" if step.tested_with else ""


def names(steps: Sequence[StepRecord]) -> str:
    return ", ".join(x.name for x in steps)


def claim(report: Report) -> str:
    """Return the summary's first sentence, which gives the ground of the verdict."""
    if report.verdict == "disagrees":
        return report.summary
    return re.split(r"(?<=[a-z)%]\.) (?=[A-Z])", report.summary)[0]


def source(report: Report) -> list[tuple[str, StepRecord | None]]:
    """Return the program's lines that are not blank, each with the step that it defines."""
    steps = {report.program.lines[step.name]: step for step in report.steps}
    lines = enumerate(report.program.text.split("\n"), 1)
    return [(line, steps.get(number)) for number, line in lines if line.strip()]


def featured(report: Report) -> str:
    """Return the step whose intervention is shown at first."""
    steps = [x for own in report.variables for x in own]
    return max(steps, key=lambda x: (x.is_evidence, x.score is not None)).name


def _shares(step: StepRecord) -> str:
    """List the shares that can be told from 0, the greatest first."""
    shares, margins = step.shapley, step.shapley_margin
    clear = [x for x in shares if abs(shares[x]) > margins.get(x, 0)]
    if not clear:
        return "No site's share can be told from 0."
    listed = ", ".join(
        f"{x} {number(shares[x])}" + (f" ± {number(margins[x])}" if margins.get(x) else "")
        for x in sorted(clear, key=lambda x: -shares[x])
    )
    others = len(shares) - len(clear)
    return f"Shares: {listed}" + (f", and {others} that cannot be told from 0." if others else ".")


def remarks(step: StepRecord) -> str:
    parts = [step.reason]
    if step.instead:
        parts.append(f"In its place, {step.instead}.")
    if step.tested_with:
        parts.append(f"It is one variable with {', '.join(step.tested_with)}.")
    if others := [x for x in step.indistinguishable_from if x not in step.tested_with]:
        parts.append(f"No intervention tells it from {', '.join(others)}.")
    if step.shapley:
        parts.append(_shares(step))
    if step.carriers:
        label = "Also carried by" if step.sites else "Passes, but is not credited, at"
        more = f" and {len(step.carriers) - 8} more" if len(step.carriers) > 8 else ""
        parts.append(f"{label} {', '.join(step.carriers[:8])}{more}.")
    return " ".join(parts)


def inputs(report: Report) -> str:
    x = report.inputs
    origin = {"task": f"the task {x.name}", "file": x.name, "random": "random strings"}
    unit = "lengths {} to {}" if x.source == "task" else "{} to {} tokens"
    tested = "the same ones" if x.split == "none" else f"{x.report_sequences:,} others"
    return (
        f"Inputs: {origin.get(x.source, 'a given batch')}, {unit.format(*x.lengths)}. The "
        f"hypothesis was fitted on {x.select_sequences:,} sequences and tested on {tested} "
        f"(seed {report.settings['seed']})."
    )


def answers(report: Report) -> str:
    x = report.behaviour
    left_out = ""
    if x.left_out:
        left_out = f" {x.left_out:,} positions with no single prediction are left out."
    whole = "" if x.exact_match is None else f" ({x.exact_match:.3f} of whole sequences)"
    return (
        f"Behaviour: the same answers at {x.agreement:.3f} [{x.interval[0]:.3f}, "
        f"{x.interval[1]:.3f}] of positions{whole}; shuffled "
        f"weights {x.control:.3f}, commonest answer {x.constant:.3f}.{left_out}"
    )


def faithfulness(report: Report) -> str:
    if (x := report.faithfulness) is None:
        return "Faithfulness: no steps were tested together."
    return (
        f"Faithfulness: IIA {number(x.score)} {span(x.interval)} for {joined(x.steps, 8, ', ')}; "
        f"chance {number(x.chance)}, shuffled weights {number(x.control)}; {x.pairs:,} bases."
    )


def completeness(report: Report) -> str:
    x = report.other_heads
    if x is None:
        return "Completeness: not tested, since no step was placed."
    if not x.heads:
        return (
            "Completeness: there is no other head. Without the credited ones, agreement is "
            f"{x.control:.3f}."
        )
    heads = ", ".join(x.heads) if len(x.heads) <= 8 else f"{len(x.heads)} heads"
    worst = sorted(x.alone, key=x.alone.__getitem__)[:4]
    alone = ", ".join(f"{head} {x.alone[head]:.3f}" for head in worst)
    needed = {True: "are needed", False: "are not needed", None: "may or may not be needed"}
    said = (
        f"Completeness: other heads ({heads}) {needed[x.needed]}. Agreement is "
        f"{x.ablated.agreement:.3f} {span(x.ablated.interval)} without them and {x.control:.3f} "
        f"without the credited ones, on {x.ablated.positions:,} positions."
    )
    if x.rare_failure:
        said += f" Without them, {x.rare_failure}."
    return f"{said} Without one: {alone}." if alone else said


def mismatch(x: Mismatch) -> str:
    return f"{x.input}  (program: {x.program}; model: {x.model})"


def methods(report: Report) -> str:
    """Return a paragraph for a paper."""
    model, used, answers = report.model, report.inputs, report.behaviour
    pairs = max((x.pairs for x in (*report.steps, *report.parts)), default=0)
    parity = (
        "" if model.parity is None else f", with its own logits reproduced to {model.parity:.0e}"
    )
    offsets = ""
    if used.offset_agreement is not None:
        offsets = (
            f" Starting the position ids elsewhere kept {used.offset_agreement:.1%} of the answers."
        )
    return (
        f"We compared a transformer (layers: {model.layers}; heads per layer: {model.heads}; "
        f"width {model.d_model}) with a C-RASP program (Huang et al., arXiv 2410.02140) using "
        f"circuitmatch {report.versions['circuitmatch']}. The model was run (device: "
        f"{model.device}){parity}, and its output was read as a {report.program.score}. "
        f"{inputs(report)} Model and program agreed at {answers.agreement:.1%} of "
        f"{answers.positions:,} positions.{offsets} Steps were tested by interchange "
        f"interventions (Geiger et al., 2021) on up to {pairs} base sequences. Interchange "
        "intervention accuracy (IIA) is the lower of the agreement between patched model and "
        "patched program where the program's output changed and where it did not, with a 95% "
        f"interval over sequences. A step passes from {PASSES.level}, if that is "
        f"clearly above a model with shuffled weights. {report.method} The verdict was: "
        f"{report.verdict}."
    )
