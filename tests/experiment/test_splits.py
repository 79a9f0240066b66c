"""Whatever is chosen is chosen without the test split, and its passes are made once."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

import circuitmatch as cm
from analyses.fault_cases import planted
from circuitmatch.alignment.analysis import Analysis
from circuitmatch.crasp.sample import Sample
from circuitmatch.diagnosis.api import diagnose
from circuitmatch.diagnosis.repair import Repairer
from circuitmatch.discovery.observed import Observed
from circuitmatch.experiment import scorer
from circuitmatch.experiment.binding import bind
from circuitmatch.experiment.longer import given_longer
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.experiment.splits import split_inputs
from circuitmatch.heads.api import described
from circuitmatch.progress import silent
from circuitmatch.report import lengths

SETTINGS = cm.Settings(pairs=64, sequences=300, brief=True)


@pytest.fixture(scope="module")
def case():
    return planted(0)


def splits_of(case):
    return split_inputs(bind(case.faulty, case.program, None, case.inputs, SETTINGS), SETTINGS)


def with_few_to_test(splits):
    return replace(splits, test=splits.test.on(splits.test.sample.first(6)))


def test_no_sequence_is_in_both_splits_though_the_task_repeats_them(trained, example):
    settings = cm.Settings(lengths=(1, 8))
    bound = bind(trained("bin_majority"), example("bin_majority"), None, None, settings)
    splits = split_inputs(bound, settings)
    ours, theirs = splits.selection.sample.batch, splits.test.sample.batch
    assert (
        len((ours + theirs).distinct()) == len(ours) + len(theirs) < splits.settings.sequences / 2
    )


def test_nothing_leads_from_the_selection_split_to_the_test_split(case):
    splits = splits_of(case)
    analysis = Analysis(splits, silent)
    selection, test = analysis.selection, weakref.ref(splits.test.sample.batch)
    del splits, analysis
    gc.collect()
    assert test() is None and len(selection.sample.batch) > 100


def test_sites_and_operations_do_not_depend_on_the_test_split(case):
    usual, other = splits_of(case), with_few_to_test(splits_of(case))
    one, two = (Analysis(x, silent).report() for x in (usual, other))
    assert one.hypothesis == two.hypothesis and one.hypothesis.variables
    assert one.scores != two.scores
    ours, theirs = (described(x, agrees=True) for x in (usual, other))
    operations = [[str(y.operation) for y in x.pieces] for x, _ in ours]
    assert operations == [[str(y.operation) for y in x.pieces] for x, _ in theirs] != []
    assert ours[0][1].sequences > theirs[0][1].sequences


def test_a_blame_is_reported_whether_or_not_the_test_split_confirms_it(case):
    splits = splits_of(case)
    analysis = Analysis(splits, silent)
    longer, _ = given_longer(splits, bind(case.faulty, case.program, None, case.longer, SETTINGS))
    few = replace(longer, test={span: x.first(2) for span, x in longer.test.items()})
    repairer = Repairer(splits.selection, analysis.credited)
    clear, open_ = (diagnose(splits, x, repairer, (), (), agrees=True)[0] for x in (longer, few))
    for found, is_confirmed in ((clear, True), (open_, False)):
        (blame,), (cause,) = found.blamed, [x for x in found.causes if x.kind == "attention"]
        assert blame.step in case.at_fault
        assert blame.confirmed == cause.confirmed == is_confirmed
    report = analysis.report().model_copy(update={"diagnosis": open_})
    assert "the rest do not confirm it" in lengths.fault(report)


def test_discovery_fits_no_program_to_a_sequence_that_it_reports_on(trained, monkeypatch):
    fitted, real = set(), Observed.__init__

    def rows(batch):
        return {tuple(batch.row(n).tolist()) for n in range(len(batch))}

    def watched(seen, split):
        fitted.update(rows(split.sample.batch))
        real(seen, split)

    monkeypatch.setattr(Observed, "__init__", watched)
    # The task has so few strings of these lengths that a second draw would repeat most of them.
    found = cm.discover(trained("bin_majority"), settings=replace(SETTINGS, lengths=(1, 9)))
    tested = rows(found.result._live._test.batch)
    assert len(tested) == found.result.report.inputs.report_sequences > 50
    assert len(fitted) > 50 and fitted.isdisjoint(tested)


def test_a_part_of_a_sample_reads_the_pass_of_the_whole(case, monkeypatch):
    split, site = splits_of(case).selection, cm.Site.parse("L0H0")
    part = split.sample.take(np.array([7, 3, 50]))
    alone = Scorer(split.model, Sample(part.program, part.readout, part.batch))
    wanted = alone.answers, alone.activations(site, part.answered)
    split.scorer.record()
    monkeypatch.setattr(scorer, "Runner", None)
    shared = Scorer(split.model, part)
    assert np.array_equal(shared.answers, wanted[0])
    torch.testing.assert_close(shared.activations(site, part.answered), wanted[1])


def test_a_result_holds_no_activations(case):
    gc.collect()
    before, most = set(scorer._KEPT), []

    def held(*_):
        kept = [y for x, own in scorer._KEPT.items() if x not in before for y in own.values()]
        most.append(sum(len(x.parts) for x in kept))

    given = {"inputs": case.inputs, "settings": SETTINGS, "progress": held}
    result = cm.analyze(case.faulty, case.program, **given)
    gc.collect()
    held()
    assert result.verdict == "implements" and max(most) > 0 == most[-1]
