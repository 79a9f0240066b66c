"""Testing a description on the test split: with it in the head's place, the answers must stay."""

import numpy as np

from circuitmatch.data.vocab import SEP
from circuitmatch.experiment.criteria import KEEPS, RESTORES
from circuitmatch.heads.description import SIDES, Description
from circuitmatch.heads.replacing import Replacer
from circuitmatch.records.heads import NOT_DESCRIBED, HeadRecord


def measure(description: Description, test: Replacer) -> HeadRecord:
    """Return the head's record. The head must be watched. With no operation, the figures are those
    of the control."""
    head, operations = description.head, [x.operation for x in description.pieces]
    edits = [description.means.everywhere(test)]
    if operations:
        edits.append(description.edit(test))
    results = test.run([{head: x} for x in edits])
    control, result = results[0], results[-1]
    kept, restored = result.kept_share, result.restored(control)
    holds = bool(operations) and test.split.reaches(kept, KEEPS) and restored.reaches(RESTORES)
    if any(x.is_table for x in operations):
        holds = holds and kept.low > control.kept_share.value
    reads = _by_side([x.reads for x in operations])
    carries = _by_side([x.cargo.words if x.cargo else NOT_DESCRIBED for x in operations])
    has_cargo = all(x.cargo for x in operations)
    text = _formula([str(x) for x in operations]) if has_cargo else str(operations[0])
    in_crasp: bool | None = all(x.in_crasp for x in operations)
    if not holds or (in_crasp and not has_cargo):
        in_crasp = None
    return HeadRecord(
        site=str(head),
        operation=text if holds and has_cargo else NOT_DESCRIBED,
        in_crasp=in_crasp,
        kept=kept.value,
        interval=kept.interval,
        control=control.kept_share.value,
        restored=restored.value if operations else 0,
        sequences=kept.sequences,
        reads=reads if holds else NOT_DESCRIBED,
        carries=carries if holds else NOT_DESCRIBED,
        active=description.where,
        absolute=holds and any(x.is_absolute for x in operations),
        overlap=_overlap(description, test),
        closest="" if holds and has_cargo else text,
    )


def _overlap(description: Description, test: Replacer) -> float | None:
    """Return the share of attention that the head has in common with its description."""
    shares, sizes = [], []
    for piece in description.pieces:
        if piece.pattern:
            pairs = test.queries(description.head, piece.roles)
            attention = test.attention(description.head, pairs)
            shares.append(pairs.overlap(attention, piece.pattern.weights(pairs)))
            sizes.append(len(pairs.cells) + 1)
    return float(np.average(shares, weights=sizes)) if shares else None


def _by_side(words: list[str]) -> str:
    if len(set(words)) < 2:
        return "".join(words[:1])
    return " and ".join(f"{x} ({side})" for x, side in zip(words, SIDES, strict=True))


def _formula(operations: list[str]) -> str:
    """Join the operations of the two sides of `<sep>`, if they differ."""
    if len(set(operations)) < 2:
        return "".join(operations[:1])
    (before, _, one), (after, _, other) = (x.partition(" //") for x in operations)
    remark = f" //{one or other}" if one or other else ""
    return f"#[j < i] Q[{SEP}] == 0 ? ({before}) : ({after}){remark}"
