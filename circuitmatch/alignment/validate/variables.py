"""Running the tests that concern one variable, for each variable of a program."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from circuitmatch.alignment import near_miss, specificity, variables, verdict
from circuitmatch.alignment.completeness import spare_sites
from circuitmatch.alignment.search.placing import Plan
from circuitmatch.alignment.verdict import Finding, Level
from circuitmatch.crasp import Program, structure
from circuitmatch.crasp import syntax as s
from circuitmatch.experiment.criteria import WORTH_SEARCHING
from circuitmatch.experiment.hypothesis import Hypothesis, Steps, Variable
from circuitmatch.experiment.iia import is_testable
from circuitmatch.experiment.interchanges import Experiment
from circuitmatch.progress import Progress, track
from circuitmatch.records.report import Contest
from circuitmatch.sites import names


def sized_for(test: Experiment, plan: Plan, together: Sequence[Variable]) -> Experiment:
    """Return the experiment to test these variables on: a larger one for a close call.

    That is decided before the model is run on it, so there is no second look to bias an interval.
    """
    is_enough = not plan.is_close_call(together) and all(map(test.can_test, together))
    return test if is_enough else test.larger


def validate_variables(
    test: Experiment, plan: Plan, near_misses: Sequence[Contest], progress: Progress
) -> tuple[dict[str, Finding], list[Contest]]:
    """Return a finding for each step, and the contests on edited inputs, which need no location."""
    groups = [x.steps for x in plan.hypothesis.variables]
    for steps in variables.variables(test.sample):
        if unplaced := tuple(x for x in steps if not plan.hypothesis.of(x)):
            groups.append(unplaced)
    order = [x.name for x in test.program.steps]
    groups.sort(key=lambda steps: order.index(steps[0]))
    idle = {steps: variables.idle(test, steps) for steps in groups}
    live = [steps for steps in groups if not idle[steps]]
    varying = {name for steps in live for name in steps}
    edits = [*specificity.against_look_alikes(test, live), *near_misses]
    found: dict[Steps, Finding] = {}
    for steps in track(groups, "Testing the hypothesis", progress):
        if outcome := idle[steps]:
            value = (
                variables.constant_value(test.sample, steps[-1]) if outcome == "constant" else None
            )
            found[steps] = Finding(outcome, detail=value or "")
        else:
            found[steps] = _test(test, steps, plan, varying, _concerning(test, steps, edits))
    findings: dict[str, Finding] = {}
    for steps, finding in (found | _terms_of_sums(test.program, found)).items():
        is_evidence = _is_evidence(test, finding, findings)
        findings |= dict.fromkeys(steps, replace(finding, is_evidence=is_evidence))
    return {name: findings[name] for name in order}, edits


def _test(
    test: Experiment, steps: Steps, plan: Plan, varying: Collection[str], contests: list[Contest]
) -> Finding:
    hypothesis, program = plan.hypothesis, test.program
    variable, score, spare = hypothesis.of(steps[0]), None, ""
    first, is_missed = program.step(steps[0]), steps[0] in hypothesis.missed
    if variable:
        test = sized_for(test, plan, [variable])
    if variable and test.can_test(variable):
        (score,) = test.records([variable])
        graded = verdict.grade(score)
        earliest = variables.first_layer(test.sample, first.name, varying)
        if variable.location.depth[0] < earliest:
            graded = "too early"
        # Sites that bring about many of its changes, and others too, may hold something else.
        if graded in verdict.PROMISING or score.changed >= WORTH_SEARCHING:
            contests = [*contests, *specificity.contests(test, variable)]
        if graded in verdict.PROMISING:
            spare = " and ".join(names(spare_sites(test, variable)))
    elif variable or is_missed:
        is_rare = variable or not is_testable(test.counterfactuals(steps))
        graded = "rare" if is_rare else "fails"
    else:
        graded = "not given"
    layers = variables.layers_needed(test.sample, first.name, varying)
    if graded == "fails" and layers > test.model.cfg.n_layers:
        graded = "no site"
    outcome = verdict.outcome(graded, contests, bool(spare), _is_inside(test, steps, hypothesis))
    counts_positions = first.expr.has(s.Count) and not structure.counts_tokens(program, first)
    if score and outcome != "passes" and counts_positions:
        outcome = "position"
    only_exists = outcome == "passes" and variables.only_exists(test.sample, steps[-1])
    detail = spare
    if outcome == "no site":
        detail = f"{layers} layers, and the model has {test.model.cfg.n_layers}"
    return Finding(outcome, variable, score, contests, detail, only_exists)


def _terms_of_sums(program: Program, found: dict[Steps, Finding]) -> dict[Steps, Finding]:
    """Return new findings for the unnamed terms of each sum that attention computes at once.

    A term with no name claims nothing apart from its sum, so it need not be found by itself.
    """
    sums: dict[str, str] = {}
    for finding in found.values():
        variable = finding.credited
        if (
            variable
            and finding.level == Level.IMPLEMENTED
            and all(x.owner for x in variable.location.sites)
        ):
            for name in variable.steps:
                sums |= dict.fromkeys(variables.unnamed_terms(program.step(name)), name)
    return {
        steps: Finding("term", detail=sums[steps[0]])
        for steps, finding in found.items()
        if Level.IDLE < finding.level < Level.IMPLEMENTED and all(x in sums for x in steps)
    }


def _concerning(test: Experiment, steps: Steps, edits: Sequence[Contest]) -> list[Contest]:
    """Return the steps' own contests, and those lost to a table that bypasses them."""
    lost = [x for x in edits if x.outcome == "lost" and x.kind != near_miss.KIND]
    cut = {name for x in lost for name in x.steps}
    own = [x for x in edits if not {*x.steps}.isdisjoint(steps)]
    if steps[-1] in structure.reaching_output(test.program, test.sample.readout, cut):
        return own
    return own + [x for x in lost if x not in own]


def _is_inside(experiment: Experiment, steps: Steps, hypothesis: Hypothesis) -> bool:
    """Return whether any model of this shape must compute the step in the MLP that answers.

    That is not said of an `and` or `or` of several tests, which a model may group another way.
    """
    program, mlps = experiment.program, experiment.model.sites_of("mlp")
    tests = [x for x in program.step(steps[0]).expr.steps if program.step(x).is_boolean]
    earlier = filter(None, map(hypothesis.of, structure.before(program, steps)))
    start = max((x.location.depth for x in earlier), default=(0, 0))
    return len(tests) < 2 and not any(x.depth > start for x in mlps[:-1])


def _is_evidence(experiment: Experiment, found: Finding, earlier: dict[str, Finding]) -> bool:
    """Return whether finding the steps shows the mechanism. A step that is the answer does so only
    if all that it is made from is found."""
    if not found.credited:
        return False
    steps, program = found.credited.steps, experiment.program
    inputs = (earlier[x].level for x in structure.before(program, steps) if x in earlier)
    is_table = len(program.step(steps[0]).indices) > 1
    if is_table or all(x in (Level.IDLE, Level.IMPLEMENTED) for x in inputs):
        return True
    return experiment.split.design(steps).says_more_than_answer
