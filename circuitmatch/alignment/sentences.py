"""The sentences that say what an analysis found. They are stored in the report."""

from collections.abc import Collection, Mapping, Sequence

from circuitmatch.experiment.criteria import AGREES, AHEAD, CLOSER, LEFT_OUT, UNDER_CONSTANT
from circuitmatch.experiment.estimate import share_of
from circuitmatch.records.behaviour import Behaviour, NearMiss, OtherHeads
from circuitmatch.records.report import Contest, Report, StepRecord
from circuitmatch.records.scores import ScoreRecord
from circuitmatch.sites import joined

METHOD = (
    "Each intervention set a random subset of the steps at a random subset of positions, each "
    "from its own source position, or on a whole suffix from the same input with another prefix. "
    "Where no few whole sites held a step, directions of many sites were learned on the selection "
    "split, and its control was fitted in the same way. The hypothesis also had to be complete "
    "(other heads were resampled), minimal, and to beat rival accounts where they predicted "
    "otherwise. The intervals are Jeffreys intervals at the effective number of sequences, and the "
    "number of bases was fixed on the selection split."
)
TOO_SHALLOW = "the model does something that takes fewer layers"
SAVED = (
    "The hypothesis is a saved one. If it was found on these inputs with another seed, its search "
    "saw some of the sequences that it is now tested on."
)

_DOUBT = (
    " Some options of the model had to be assumed (see the notes), and a wrong assumption may be "
    "the cause; settle those before you change the program."
)
_LISTED = 6
_REASONS = {
    "unused": "No output depends on it.",
    "token": "It only restates the current token, which the embedding holds.",
    "constant": "It is constant on these inputs: always {detail}.",
    "no effect": "Setting it never changes the output on these inputs.",
    "position": "It counts positions alone, and no site holds it apart from the position, which "
    "any model is given.",
    "inside": "Its inputs are found, but no site lies between them and the answer to hold it.",
    "term": "It is a term of {detail} with no name of its own, and attention computes that sum.",
    "too early": "The output asks only whether it is zero, and its closest sites lie too early to "
    "have counted it. A high IIA there is that of some simpler test.",
    "not given": "The hypothesis gives it no sites.",
    "rare": "Setting it gives a new, defined output too seldom to score; give more pairs, or more "
    "varied inputs.",
    "uncertain": "Its IIA cannot be told from the pass mark, chance or the control; more pairs "
    "may help.",
    "no site": "The program's nested counts take {detail}, which leaves it no site.",
    "fails": "No location that was tried behaves like it.",
    "lost": "A rival accounts for the model better.",
    "not separable": "Its location passes, but a rival would too.",
    "unreliable": "Interventions at the sites follow it well above chance, but not reliably.",
    "borderline": "Interventions at the sites follow it well above chance, and its IIA cannot be "
    "told from the pass mark; more pairs may help.",
    "neighbour": "Its location passes, but holds a slightly different step.",
    "padded": "It passes, but {detail} can be left out at no cost.",
    "passes": "Interventions at the sites do what the same interventions on the step do.",
}
_CONTEXTS = {"token": "the current token", "position": "the position"}
_LABELS = {
    "implemented": "Implemented",
    "partial": "Partial",
    "not-found": "Not found",
    "untestable": "Could not be tested",
}


def reason(
    outcome: str,
    detail: str,
    score: ScoreRecord | None,
    contests: Sequence[Contest],
    only_exists: bool,
) -> str:
    """Say why a step has its verdict."""
    said = [_REASONS[outcome].format(detail=detail)]
    if score and outcome in ("passes", "borderline", "unreliable"):
        if score.context and score.pairing != "spliced":
            said.append(f"The sites give it only together with {context(score.context)}.")
        if score.ranks:
            said.append(_learned(score))
        elif score.in_subspace:
            said.append("They hold other things too, so only its subspace was set.")
    if only_exists:
        said.append("The output asks only whether it is zero, so no more of it was tested.")
    wanted = {"lost": "lost", "neighbour": "lost", "not separable": "not separable"}.get(outcome)
    decisive = [x for x in contests if x.outcome == wanted and (x.must_win or wanted == "lost")]
    return " ".join([*said, *map(contest, decisive[:1])])


def context(parts: Collection[str]) -> str:
    return " and ".join(_CONTEXTS[x] for x in parts)


def _learned(score: ScoreRecord) -> str:
    said = f"It lies in {sum(score.ranks.values()):,} learned directions of them"
    if score.pairing == "spliced":
        return f"{said}, which were set from the same input with another prefix."
    return f"{said}."


def contest(x: Contest) -> str:
    own, other = x.support
    if x.kind == "cancelling term":
        return (
            f"It has a term that cancels: a probe reads {own:.3f} of its variance, and {other:.3f} "
            f"of that of {x.rival}."
        )
    if x.by == "probe":
        return f"Beyond what {x.rival} would show, a probe reads {own:.2f} of its variance."
    if not x.cases:
        return f"None of the {x.by} tells it from {x.rival}."
    where = "edited inputs" if x.by == "edited inputs" else "sequences"
    return (
        f"On the {x.cases:,} {where} where the two differ, the model follows {x.rival} on "
        f"{other:.0%} and the program on {own:.0%}."
    )


def holds_instead(x: Contest) -> str:
    if x.by == "edited inputs":
        return f"the model follows {x.rival}"
    return f"its sites hold {x.rival}"


def reads_instead(heads: Mapping[str, str]) -> str:
    listed = joined([f"{head} reads {words}" for head, words in heads.items()], 4, ", and ")
    return f"no head that the model needs can reach its positions: {listed}"


def part_falls_short(parts: Sequence[str]) -> str:
    return f"The count inside it falls short: {', '.join(parts)}."


def summary(report: Report, row: str, has_guesses: bool, terms: Collection[str]) -> str:
    """Return a paragraph that can be quoted.

    `row` names the row of the table that gave the verdict. `has_guesses` says whether an option of
    the model was guessed. The `terms` of sums claim nothing, and are left out.
    """
    answers = report.behaviour
    steps = [x for x in (*report.steps, *report.parts) if x.name not in terms]
    share = f"{answers.agreement:.1%} of {answers.positions:,} scored positions"
    if row in ("other answers", "rare answer", "near miss", "unsure"):
        return f"{scope(report)}, {_on_answers(answers, row, share, has_guesses)}"
    agrees = f"{scope(report)}, the model gives the program's answers ({share})"
    others = _other_heads(report.other_heads) if report.other_heads else ""
    claim = {
        "all": " and implements it: every testable step is found, and no other head is needed.",
        "only token": " and implements it: both read only the token, and no head is needed.",
        "some steps": ", and some of the mechanism matches.",
        "unfaithful": ", and each testable step passes alone, but they do not pass together.",
        "incomplete": f", but it needs {others}.",
        "other heads": f", but we could not tell whether it needs {others}.",
        "no step": ", but it comes by them in another way.",
        "nothing found": ", but we found neither its steps nor another algorithm.",
        "untested": ", but too little could be tested to say how.",
        "only answer": ", but no step could be tested apart from the answer.",
    }[row]
    said = [agrees + claim]
    for verdict, label in _LABELS.items():
        own = [x for x in steps if x.verdict == verdict]
        if verdict == "implemented" and row in ("no step", "nothing found", "only answer"):
            label = "Found only as the answer"
        if own:
            said.append(f"{label}: {_listed(own)}.")
    accounts: dict[str, list[str]] = {}
    for step in (x for x in report.steps if x.instead):
        accounts.setdefault(step.instead, []).append(step.name)
    said += [f"In place of {joined(own, _LISTED, ', ')}, {x}." for x, own in accounts.items()]
    if row == "untested" and report.other_heads and report.other_heads.needed:
        said.append(f"A step that could not be tested may be why it needs {others}.")
    if (x := report.faithfulness) and any(step.is_evidence for step in steps):
        said.append(
            f"Interchange intervention accuracy (IIA) over the located steps is {x.score:.2f} (95% "
            f"interval {x.interval[0]:.2f} to {x.interval[1]:.2f}; chance {x.chance:.2f}; "
            f"{x.pairs:,} base sequences)."
        )
    if answers.near_miss:
        said.append(_near_miss(answers))
    return " ".join([*said, *_rivals(report.contests)])


def scope(report: Report) -> str:
    x = report.inputs
    origin = {"task": f"the task {x.name}", "file": x.name, "random": "random strings"}
    unit = "lengths {} to {}" if x.source == "task" else "{} to {} tokens"
    count = (
        f"all {x.report_sequences:,}" if x.split == "none" else f"{x.report_sequences:,} held-out"
    )
    where = origin.get(x.source, "those given")
    return f"On {count} sequences from {where} ({unit.format(*x.lengths)})"


def notes(report: Report) -> list[str]:
    """Return what a reader must know before quoting the verdict."""
    found, answers = [], report.behaviour
    if report.inputs.split == "none":
        found.append(all_inputs(report.inputs.report_sequences))
    if answers.left_out > LEFT_OUT * answers.positions:
        found.append(
            f"The program predicts no token, or several, at {answers.left_out:,} scored positions. "
            f"The verdict covers only the other {answers.positions:,}; predict lines can add more."
        )
    worst = min(report.by_length, key=lambda x: x.behaviour.agreement, default=None)
    if worst and worst.behaviour.interval[1] < min(answers.interval[0], AGREES.level):
        low, high = report.inputs.lengths
        found.append(
            f"The verdict is for lengths {low} to {high} together. At lengths {worst.lengths[0]} "
            f"to {worst.lengths[1]} they agree at {worst.behaviour.agreement:.1%} of positions, "
            f"and on {worst.behaviour.exact_match:.1%} of whole sequences."
        )
    if absent := [f"{x.source} to {x.target}" for x in report.wiring if x.verdict == "absent"]:
        found.append(f"Path patching does not find the program's edge from {'; '.join(absent)}.")
    return found


def all_inputs(sequences: int) -> str:
    return (
        f"There are only {sequences} different inputs, so the search and the test both use them "
        "all, with separate interventions. The intervals of the IIA are over interventions on "
        "these strings, and say nothing of other strings."
    )


def read_among(part: int, whole: int, agreement: float | None) -> str:
    note = f"The model's output is read among {part:,} of its {whole:,} tokens."
    return note if agreement is None else f"{note} Read among all, agreement is {agreement:.1%}."


def _on_answers(answers: Behaviour, row: str, share: str, has_guesses: bool) -> str:
    if row == "unsure":
        return (
            f"the model agrees at {share}, which does not settle whether it gives the program's "
            "answers."
        )
    said = {
        "other answers": f"the model gives the program's answer at only {share}.",
        "rare answer": f"the model agrees at {share}, but {answers.rare_failure}.",
        "near miss": f"the model agrees at {share}.",
    }[row]
    miss = answers.near_miss
    if miss and (row == "near miss" or _explains(miss, answers, row)):
        return (
            f"{said} It is closer to the program with {miss.line}, which it follows on "
            f"{miss.followed:,} of the {miss.sequences:,} inputs where the two differ."
        )
    # A model that was loaded wrongly says nothing of the program.
    if has_guesses:
        return said + _DOUBT
    if answers.interval[1] < UNDER_CONSTANT * answers.constant:
        return (
            f"{said} That is far less than a constant answer would get: if the model is trained, "
            "check the order of the vocab line, and the predict lines."
        )
    return said


def _explains(miss: NearMiss, answers: Behaviour, row: str) -> bool:
    """Whether a near miss accounts for a disagreement that was found without it."""
    if share_of(miss.followed, miss.sequences).low <= AHEAD:
        return False
    return row == "rare answer" or 1 - miss.agreement <= CLOSER * (1 - answers.agreement)


def _near_miss(answers: Behaviour) -> str:
    """Name a near miss that the real inputs do not settle, with its counts."""
    miss = answers.near_miss
    assert miss
    said = f"A near miss has {miss.line}. Where the two differ, the model follows it on "
    if miss.proposed_on is None:
        return f"{said}{miss.followed:,} of {miss.sequences:,} inputs."
    followed, sequences = miss.proposed_on
    return (
        f"{said}{followed:,} of {sequences:,} inputs in the split that suggested it, and on "
        f"{miss.followed:,} of {miss.sequences:,} in the other."
    )


def _other_heads(others: OtherHeads) -> str:
    result = others.rare_failure or f"agreement is {others.ablated.agreement:.1%}"
    heads = joined(others.heads, 4, ", ")
    return f"heads outside the hypothesis ({heads}): with them resampled, {result}"


def _listed(steps: Sequence[StepRecord]) -> str:
    places: dict[str, list[str]] = {}
    for x in steps:
        where = f" {'in a subspace of' if x.in_subspace else 'at'} {joined(x.sites, 4)}"
        where += f" given {context(x.context)}" if x.context else ""
        places.setdefault(where if x.sites else "", []).append(x.name)
    return joined(
        [joined(own, _LISTED, ", ") + where for where, own in places.items()], _LISTED, "; "
    )


def _rivals(contests: Sequence[Contest]) -> list[str]:
    """List each rival under its worst outcome for the hypothesis."""
    said, seen = [], set[str]()
    labels = {
        "lost": "Rivals that win",
        "not separable": "Rivals that could not be separated",
        "won": "Rivals beaten",
    }
    for outcome, label in labels.items():
        own = {x.rival: x for x in contests if x.outcome == outcome and x.rival not in seen}
        # Accounts of another kind say more than the many edits of a definition.
        listed = sorted(own, key=lambda x: own[x].kind in ("neighbour", "look-alike"))
        if own:
            said.append(f"{label}: {joined(listed, 3, '; ')}.")
        seen |= own.keys()
    return said[::-1]
