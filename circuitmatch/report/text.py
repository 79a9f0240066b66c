"""Wording that the terminal and the page share."""

from circuitmatch.alignment.records import Interval, Mismatch, Report, StepRecord


def number(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}".replace("-0.00", "0.00")


def span(interval: Interval | None) -> str:
    return "" if interval is None else f"[{interval[0]:.2f}, {interval[1]:.2f}]"


def where(step: StepRecord) -> str:
    if step.sites or not step.tested_at:
        return " + ".join(step.sites) or "–"
    return f"(closest: {' + '.join(step.tested_at)})"


def remarks(step: StepRecord) -> str:
    parts = [step.reason]
    if step.tested_with:
        parts.append(f"Swapped together with {', '.join(step.tested_with)}.")
    if step.indistinguishable_from:
        parts.append(f"Interchange cannot tell it from {', '.join(step.indistinguishable_from)}.")
    if step.shapley:
        shares = ", ".join(f"{site} {number(share)}" for site, share in step.shapley.items())
        parts.append(f"Shares: {shares}.")
    if step.carriers:
        label = "Also carried by" if step.sites else "Passes, but is not credited, at"
        parts.append(f"{label} {', '.join(step.carriers)}.")
    return " ".join(parts)


def inputs(report: Report) -> str:
    x = report.inputs
    origin = {"task": f"the task {x.name}", "file": x.name, "random": "random strings"}
    unit = "lengths {} to {}" if x.source == "task" else "{} to {} tokens"
    return (
        f"Inputs: {origin.get(x.source, 'a given batch')}, {unit.format(*x.lengths)}. Sites were "
        f"chosen on {x.select_sequences:,} sequences and scored on {x.report_sequences:,} others "
        f"(seed {report.settings['seed']})."
    )


def answers(report: Report) -> str:
    x = report.behaviour
    left_out = f" {x.left_out:,} positions with no single prediction are left out."
    return (
        f"Same answers: {x.agreement:.3f} [{x.interval[0]:.3f}, {x.interval[1]:.3f}]; shuffled "
        f"weights {x.control:.3f}, commonest answer {x.constant:.3f}." + left_out * bool(x.left_out)
    )


def other_heads(report: Report) -> str:
    x = report.other_heads
    if x is None:
        return "Other heads: not tested, since no step was placed."
    if not x.heads:
        return f"Other heads: there are none. Ablating the credited ones leaves {x.control:.3f}."
    heads = ", ".join(x.heads) if len(x.heads) <= 8 else f"{len(x.heads)} heads"
    worst = sorted(x.alone, key=x.alone.__getitem__)[:4]
    alone = ", ".join(f"{head} {x.alone[head]:.3f}" for head in worst)
    return (
        f"Other heads ({heads}): {'needed' if x.needed else 'not needed'}. Agreement is "
        f"{x.ablated.agreement:.3f} without them and {x.control:.3f} without the credited ones, "
        f"on {x.ablated.positions:,} positions." + (f" Without one: {alone}." if alone else "")
    )


def mismatch(x: Mismatch) -> str:
    return f"{x.input}  (program: {x.program}; model: {x.model})"
