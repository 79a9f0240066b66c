"""Running the tests that concern one variable, for each variable of a program."""

from collections.abc import Sequence
from dataclasses import replace

from circuitmatch.alignment import variables, verdict
from circuitmatch.alignment.experiment import Experiment
from circuitmatch.alignment.validate import specificity
from circuitmatch.alignment.validate.completeness import spare_sites
from circuitmatch.alignment.verdict import Finding, Level
from circuitmatch.causal import Hypothesis, Variable
from circuitmatch.causal.hypothesis import Steps
from circuitmatch.causal.metric import PASSES, is_testable
from circuitmatch.crasp import structure
from circuitmatch.crasp import syntax as s
from circuitmatch.progress import Progress, track
from circuitmatch.report.records import Contest
from circuitmatch.sites import names


def validate_variables(
    experiment: Experiment, hypothesis: Hypothesis, progress: Progress
) -> tuple[dict[str, Finding], list[Contest]]:
    """A finding for each step, and the contests on edited inputs, which need no location."""
    groups = [x.steps for x in hypothesis.variables]
    for steps in variables.variables(experiment.sample):
        groups += filter(None, [tuple(x for x in steps if not hypothesis.of(x))])
    order = [x.name for x in experiment.program.steps]
    groups.sort(key=lambda steps: order.index(steps[0]))
    idle = {steps: variables.idle(experiment, steps) for steps in groups}
    live = [steps for steps in groups if not idle[steps]]
    edits, findings = list(specificity.against_look_alikes(experiment, live)), dict[str, Finding]()
    for steps in track(groups, "Testing the hypothesis", progress):
        found = idle[steps] or _test(
            experiment, steps, hypothesis, _against(experiment, steps, edits)
        )
        found = replace(found, is_evidence=_is_evidence(experiment, found, findings))
        findings |= dict.fromkeys(steps, found)
    return {name: findings[name] for name in order}, edits


def _test(
    experiment: Experiment, steps: Steps, hypothesis: Hypothesis, contests: list[Contest]
) -> Finding:
    variable, score, spare = hypothesis.of(steps[0]), None, ""
    is_missed, is_large = steps[0] in hypothesis.missed, experiment.model.is_large
    if variable:
        experiment = experiment.larger if _is_open(experiment, variable) else experiment
    if variable and is_testable(experiment.data(variable)):
        (score,) = experiment.records([variable])
        if (graded := verdict.grade(score)) in ("passes", "unreliable"):
            contests = [*contests, *specificity.contests(experiment, variable)]
            spare = " and ".join(names(spare_sites(experiment, variable)))
    elif variable or is_missed:
        is_rare = variable or not is_testable(experiment.counterfactuals(steps))
        graded = "rare" if is_rare else "no site"
    else:
        graded = "not given"
    if graded in ("fails", "no site") and is_large and is_missed:
        graded = "screened"
    outcome = verdict.outcome(
        graded, contests, bool(spare), _is_inside(experiment, steps, hypothesis)
    )
    first = experiment.program.step(steps[0])
    if score and outcome != "passes" and first.expr.has(s.Count):
        outcome = outcome if structure.counts_tokens(experiment.program, first) else "position"
    return Finding(outcome, variable, score, contests, spare)


def _is_open(experiment: Experiment, variable: Variable) -> bool:
    """Whether it needs more bases. Where the interval alone says so, no control is run on these."""
    if not is_testable(experiment.data(variable)):
        return True
    low, high = experiment.interval(variable)
    return low < PASSES <= high or verdict.is_close(*experiment.records([variable]))


def _against(experiment: Experiment, steps: Steps, edits: Sequence[Contest]) -> list[Contest]:
    """The steps' own contests, and lost ones that cut them off from the output."""
    lost = [x for x in edits if x.outcome == "lost"]
    cut = {name for x in lost for name in x.steps}
    live = structure.reaching_output(experiment.program, experiment.sample.readout, cut)
    own = [x for x in edits if not {*x.steps}.isdisjoint(steps)]
    return own + [x for x in lost if x not in own and steps[-1] not in live]


def _is_inside(experiment: Experiment, steps: Steps, hypothesis: Hypothesis) -> bool:
    """Whether any model of this shape must compute the step within the MLP that gives the answer.

    That is not said of an `and` or `or` of several tests, which a model may group another way.
    """
    program, mlps = experiment.program, experiment.model.sites_of("mlp")
    tests = [x for x in program.step(steps[0]).expr.steps if program.step(x).is_boolean]
    earlier = filter(None, map(hypothesis.of, structure.before(program, steps)))
    start = max((x.location.depth for x in earlier), default=(0, 0))
    return len(tests) < 2 and not any(x.depth > start for x in mlps[:-1])


def _is_evidence(experiment: Experiment, found: Finding, earlier: dict[str, Finding]) -> bool:
    """A step that is the answer shows the mechanism only if all that it is made from is found."""
    if not found.credited:
        return False
    steps, program = found.credited.steps, experiment.program
    inputs = (earlier[x].level for x in structure.before(program, steps) if x in earlier)
    is_table = len(program.step(steps[0]).indices) > 1
    if is_table or all(x in (Level.IDLE, Level.IMPLEMENTED) for x in inputs):
        return True
    design = experiment.design(steps)
    return design.says_more_than(design.answers)
