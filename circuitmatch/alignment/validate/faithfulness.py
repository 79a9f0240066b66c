"""The test of faithfulness: do interventions on the model do what they do on the program?"""

from collections.abc import Sequence

from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.verdict import is_close
from circuitmatch.causal import Variable
from circuitmatch.report.records import ScoreRecord
from circuitmatch.sites import site_set


def faithfulness(experiment: Experiment, variables: Sequence[Variable]) -> ScoreRecord:
    """On each base, a random subset of the variables is set, each from its own source cells."""
    score = _jointly(experiment, variables)
    is_open = is_close(score) and not experiment.model.is_large
    return _jointly(experiment.larger, variables) if is_open else score


def _jointly(experiment: Experiment, variables: Sequence[Variable]) -> ScoreRecord:
    if len(variables) == 1:
        return experiment.records(variables)[0]
    settings = [(x.overridden(experiment.program), x.location.context) for x in variables]
    data = experiment.sampler.joint(settings, experiment.rng("faithfulness"))
    swaps = list(zip(data.interchanges, (x.location for x in variables), strict=True))
    (real,), (control,) = (experiment.swapped([(data, swaps)], x) for x in (False, True))
    steps = tuple(name for x in variables for name in x.steps)
    sites = site_set(site for x in variables for site in x.location.sites)
    return ScoreRecord(**experiment.fields(data, steps, sites, real, control))
