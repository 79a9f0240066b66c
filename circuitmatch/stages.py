"""The order of the work after a verdict: diagnostics, heads, and the diagnosis.

Each pass is kept until the last stage that reads it is done.
"""

from itertools import accumulate

from circuitmatch.alignment import gathering, sentences
from circuitmatch.alignment.analysis import Analysis
from circuitmatch.alignment.provenance import with_longer
from circuitmatch.alignment.verdict import Level
from circuitmatch.diagnosis.api import diagnose
from circuitmatch.diagnosis.repair import Repairer, Repairs
from circuitmatch.diagnosis.running import Mechanism
from circuitmatch.experiment.binding import Binding
from circuitmatch.experiment.criteria import READY
from circuitmatch.experiment.hypothesis import Steps
from circuitmatch.experiment.longer import drawn_longer, given_longer
from circuitmatch.heads.api import described
from circuitmatch.heads.choosing import Leads
from circuitmatch.heads.pictures import pictures
from circuitmatch.heads.prescribed import Prescription
from circuitmatch.progress import Progress, silent
from circuitmatch.records.heads import NOT_DESCRIBED
from circuitmatch.records.report import Report
from circuitmatch.sites import Site, Sites, site_set


def full_report(
    analysis: Analysis,
    given: Binding | None,
    progress: Progress = silent,
    with_heads: bool = False,
    with_diagnosis: bool = False,
) -> tuple[Report, Mechanism]:
    """Return the report, and the means to run the model with its steps repaired.

    `given` has the user's longer inputs. A brief analysis gets a diagnosis only on those, unless
    it is asked for `with_diagnosis`, and its heads only if it is asked for `with_heads`.
    """
    splits, report = analysis.splits, analysis.report()
    is_full = not splits.settings.brief
    if is_full:
        gathering.add_interventions(report, analysis, progress)
    analysis.test.release()
    repairer = Repairer(splits.selection, analysis.credited)
    heads = site_set(head for x in analysis.credited for head in x.heads)
    if is_full or with_heads:
        heads = _add_heads(report, analysis, repairer, heads, progress)
    longer = drawn_longer(splits) if is_full or with_diagnosis else None
    if is_full:
        gathering.add_lengths(report, analysis, longer, progress)
    report.notes += sentences.notes(report)
    if given:
        longer, notes = given_longer(splits, given)
        report.notes += notes
        report.command = with_longer(report.command, given.name)
    if is_full:
        gathering.add_examples(report, analysis, longer)
    splits.release()
    chosen: Repairs = ()
    if longer:
        progress("Diagnosing longer inputs", 0, 1)
        agrees = report.verdict != "disagrees"
        unplaced = _unplaced(analysis)
        report.diagnosis, chosen = diagnose(splits, longer, repairer, heads, unplaced, agrees)
        progress("Diagnosing longer inputs", 1, 1)
    if is_full:
        report.counterexamples = gathering.counterexamples(splits, longer, progress)
    return report, Mechanism(splits, analysis.credited, chosen)


def _add_heads(
    report: Report, analysis: Analysis, repairer: Repairer, credited: Sites, progress: Progress
) -> Sites:
    """Describe the heads that the model needs, and return them with those of the hypothesis."""
    found = described(analysis.splits, report.verdict != "disagrees", _leads(analysis), progress)
    report.heads = [record for _, record in found]
    pieces = {x.head: () if record.reads == NOT_DESCRIBED else x.pieces for x, record in found}
    prescribed: dict[Site, Prescription] = {}
    unplaced = _unplaced(analysis)
    for variable in repairer.variables:
        for head, own in repairer.prescribed(variable).items():
            # Its pattern beside the head's would suggest that the step was found there.
            if own.step in unplaced:
                continue
            if head not in prescribed or own.overlap > prescribed[head].overlap:
                prescribed[head] = own
    report.attention_pictures = pictures(analysis.splits.test, pieces, prescribed)
    return site_set([*credited, *pieces])


def _leads(analysis: Analysis) -> Leads:
    """Return the heads by their greatest share, and the layer by which each step is written."""
    answers, ready, greatest = (
        analysis.test.sample.readout.steps,
        dict[str, int](),
        dict[Site, float](),
    )
    for variable, measured in analysis.shares.items():
        shares = {site: x.value for site, x in measured.items()}
        for site in (x for x in shares if x.owner):
            greatest[site.owner or site] = max(shares[site], greatest.get(site.owner or site, 0))
        sums = zip(shares, accumulate(shares.values()), strict=True)
        last = next((site for site, total in sums if total >= READY), variable.location.sites[-1])
        if answers.isdisjoint(variable.steps):
            ready |= dict.fromkeys(variable.steps, last.layer + 1)
    return Leads(tuple(sorted(greatest, key=lambda x: -greatest[x])), ready)


def _unplaced(analysis: Analysis) -> Steps:
    """Return the steps that the output needs, and that have no site to repair."""
    return tuple(x for x, y in analysis.findings.items() if Level.IDLE < y.level < Level.PARTIAL)
