"""What a finished run tells its user."""

from collections.abc import Iterator
from typing import Any

from circuitmatch.training.recipe import FITS


def summary(record: dict[str, Any]) -> Iterator[str]:
    """Describe a training run in words.

    Parameters
    ----------
    record
        A checkpoint's `training`.

    Returns
    -------
    iterator of str
        The lines that `circuitmatch train` prints.

    Examples
    --------
    >>> model = cm.load_model("examples/bin_majority.pt")
    >>> any("100.00%" in x for x in summary(model.training))
    True
    """
    # Checkpoints of the first release lack these two keys.
    inputs, sizes = record.get("measured_on", "fresh samples"), record.get("sequences", {})
    yield f"Sequences right in each range of lengths, on {inputs}:"
    for span, share in record["accuracy"].items():
        yield f"  {span}: {share:.2%} of {sizes.get(span, record['recipe']['eval_size']):,}"
    if next(iter(record["accuracy"].values())) < FITS:
        yield "It has not learnt the training lengths; try more --steps, or another --seed or --lr."
    if not (towards := record.get("towards")):
        return
    yield "Each step's sites, and its interchange intervention accuracy at the training lengths:"
    for step, sites in towards["truth"].items():
        own = [x for name, x in towards["interchange"].items() if name.partition(".")[0] == step]
        score = f", {min(own):.2f}" if own else ""
        yield f"  {step}: {' + '.join(sites) or 'no site'}{score}"
    yield (
        f"With all else resampled, {towards['resampled']:.2%} of the answers stay. Heads overlap "
        f"their patterns by {towards['attention']:.2f} or more."
    )
    if not towards["holds"]:
        yield "The training objective does not hold, so do not take these sites as the truth."
    if len(record["accuracy"]) > 1:
        yield (
            "It read no input beyond the training lengths. Heads with a window saw unlabelled "
            "filler at every position. Counts over the whole prefix were also set to those of "
            "longer inputs, with the program's answers for them."
        )
