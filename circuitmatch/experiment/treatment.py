"""Finding out on the model how it reads the ends of its inputs.

A file does not say whether its padding is masked, whether `<bos>` was left out of it, or whether
`<s>` is a `<bos>`. Each treatment that the inputs allow is therefore tried, on the selection split.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Int

from circuitmatch.crasp.sample import Sample
from circuitmatch.data.batch import Batch
from circuitmatch.data.ends import Ends, openers, padding
from circuitmatch.data.vocab import BOS, EOS, PAD, SEP, Vocab, is_special
from circuitmatch.errors import InputError, ProgramError
from circuitmatch.experiment.criteria import AGREES, CLOSER, GOOD_ENOUGH
from circuitmatch.experiment.scorer import Scorer
from circuitmatch.models import Model


@dataclass(frozen=True)
class Treatment:
    """What is done to the inputs for the model, and the vocabulary in which programs read them."""

    ends: Ends
    vocab: Vocab
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class _Attempt:
    """The model and each program on the inputs under one treatment."""

    model: Model
    ends: Ends
    samples: list[Sample]
    fits: bool
    """Whether all the inputs fit the model's context, and not only those tried."""

    @property
    def batch(self) -> Batch:
        return self.samples[0].batch

    @cached_property
    def agreement(self) -> float:
        """That of the program that does best."""
        answering = (x for x in self.samples if len(x.answered))
        return max((Scorer(self.model, x).right.mean() for x in answering), default=0.0)

    @property
    def clearly_disagrees(self) -> bool:
        answering = (x for x in self.samples if len(x.answered))
        return all(Scorer(self.model, x).agreement.misses(AGREES) for x in answering)

    def has_the_answers_of(self, other: "_Attempt") -> bool:
        """Return whether each program gives the same answers in both, at the same tokens."""
        pairs = zip(self.samples, other.samples, strict=True)
        return all(np.array_equal(x.answers, y.answers) for x, y in pairs)


def by_programs(
    model: Model,
    samples: Sequence[Sample],
    options: Sequence[Ends],
    too_long: Collection[Ends] = (),
    is_made_up: bool = False,
) -> Treatment:
    """Return the treatment under which the model best gives a program's answers.

    `samples` have each program on the same inputs, as they stand. The usual treatment, which is the
    first of `options`, is kept if the model agrees there. If it agrees nowhere, the inputs are left
    as they stand, unless a change explains most of the errors. Inputs that we made up get another
    treatment only if the model agrees there, and clearly does not under the usual one.
    """
    plain = _attempts(model, samples, options, too_long)
    attempts = [x for attempt in plain for x in _with_roles(attempt)]
    if any(x.fits and x.agreement >= AGREES.level for x in attempts if len(attempts) > 1):
        attempts = [x for x in attempts if x.fits]
    if not attempts:
        return Treatment(options[0], samples[0].batch.vocab)
    chosen = attempts[0]
    if len(attempts) > 1 and not is_made_up:
        chosen = _best(attempts, [x.agreement for x in attempts])
    elif len(attempts) > 1 and chosen.clearly_disagrees:
        chosen = next((x for x in attempts if x.agreement >= AGREES.level), chosen)
    if len(plain) > 1 and chosen.agreement < AGREES.level:
        _refuse_masked_padding(samples[0].batch, attempts)
    notes = _role_notes(chosen.batch.vocab)
    if len(attempts) > 1:
        figures = [x.agreement for x in attempts]
        notes.append(_tried(attempts, figures, chosen, "agreement"))
    return Treatment(chosen.ends, chosen.batch.vocab, tuple(notes))


def by_model_alone(
    model: Model, frame: Sample, options: Sequence[Ends], too_long: Collection[Ends] = ()
) -> Treatment:
    """Return the treatment that the model was trained on, where no program has the answers.

    Where the model's answers depend on it, it is the one under which the model foresees the inputs'
    own next tokens, or else the one under which it is clearly the surest of its answers.
    """
    vocab = frame.batch.vocab
    # With nothing to check a change against, a token of another name is left as it stands.
    allowed = [x for x in options if x == options[0] or _changes_only_our_tokens(x, vocab)]
    attempts = _attempts(model, [frame], allowed, too_long)
    attempts = [x for x in attempts if x.fits] or attempts
    if len(attempts) < 2:
        return Treatment(attempts[0].ends if attempts else options[0], vocab)
    if all(_same_answers(attempts[0], x) >= GOOD_ENOUGH for x in attempts[1:]):
        note = "The model gives the same answers with that change to the inputs and without it."
        return Treatment(attempts[0].ends, vocab, (note,))
    figures, measure = [*map(_foresight, attempts)], "agreement with the inputs' next tokens"
    if max(figures) >= AGREES.level:
        chosen = _best(attempts, figures)
    else:
        figures, measure = [*map(_confidence, attempts)], "the model's mean confidence"
        chosen = _surest(attempts, figures)
    return Treatment(chosen.ends, vocab, (_tried(attempts, figures, chosen, measure),))


def _best(attempts: list[_Attempt], figures: list[float]) -> _Attempt:
    """Return the usual attempt or the least changed, unless another is clearly better.

    `figures` are the shares of right answers. The usual change is made only if the model then
    agrees, and does no worse than without it.
    """
    numbers = range(len(attempts))
    default = min(numbers, key=lambda k: attempts[k].ends.changes)
    if figures[0] >= max(AGREES.level, figures[default]):
        default = 0
    best = max(numbers, key=figures.__getitem__)
    is_closer = 1 - figures[best] < CLOSER * (1 - figures[default])
    alone_agrees = figures[default] < AGREES.level <= figures[best]
    return attempts[best if is_closer or alone_agrees else default]


def _surest(attempts: list[_Attempt], confidences: list[float]) -> _Attempt:
    """Return the attempt with the most confidence, if any that answers otherwise has far less."""
    highest = max(confidences)
    chosen = attempts[confidences.index(highest)]
    for other, confidence in zip(attempts, confidences, strict=True):
        is_clear = highest >= AGREES.level and 1 - highest < CLOSER * (1 - confidence)
        if not is_clear and (alike := _same_answers(chosen, other)) < AGREES.level:
            raise InputError(_undecided(attempts, alike))
    return chosen


def _attempts(
    model: Model, samples: Sequence[Sample], options: Sequence[Ends], too_long: Collection[Ends]
) -> list[_Attempt]:
    """Return an attempt for each option that makes a difference to what is scored."""
    given, found = samples[0].batch, dict[bytes, _Attempt]()
    for ends in options:
        if ends.drops_trailing != options[0].drops_trailing and not _reads_trailing(samples):
            continue
        batch = ends.apply(given)
        key = batch.lengths.tobytes() + batch.symbols.tobytes()
        batch = batch.take(np.flatnonzero(batch.lengths <= model.cfg.n_ctx))
        if key in found or not len(batch):
            continue
        attempt = _Attempt(model, ends, [x.of(batch) for x in samples], ends not in too_long)
        if any(len(x.answered) for x in attempt.samples):
            found[key] = attempt
    return list(found.values())


def _reads_trailing(samples: Sequence[Sample]) -> bool:
    """Return whether an answer may be read in the padding after a sequence.

    Otherwise it makes no difference to a causal model whether that is there.
    """
    if PAD not in samples[0].batch.vocab:
        return True
    reads_last = any(x.readout.mode == "label" and x.readout.where is None for x in samples)
    return reads_last or any(x.name == PAD for y in samples for x in y.program.literals())


def _with_roles(plain: _Attempt) -> list[_Attempt]:
    """Return the ways in which the programs may read what the model is given."""
    vocab, found = plain.batch.vocab, [plain]
    roles = _roles(plain)
    if roles and (named := _in_vocab(plain, replace(vocab, roles=roles))):
        # With the same answers, the analysis is then that of the tokens' usual names.
        found = [named] if named.has_the_answers_of(plain) else [plain, named]
    last = found[-1]
    if last.batch.runs_at_ends(last.batch.vocab.token_for(PAD))[0].any():
        skipping = _in_vocab(last, replace(last.batch.vocab, skips_padding=True))
        if skipping and not skipping.has_the_answers_of(last):
            found.append(skipping)
    return found


def _roles(attempt: _Attempt) -> tuple[tuple[str, str], ...]:
    """Return the tokens of these inputs that may stand for `<bos>`, `<sep>`, `<eos>` or `<pad>`."""
    batch, vocab = attempt.batch, attempt.batch.vocab
    times = np.bincount(batch.symbols, minlength=len(vocab))
    others = {x: vocab.named_like(x) for x in (SEP, EOS, PAD)}
    roles = {x: y for x, y in others.items() if x != y and times[vocab.symbols[y]]}
    first = np.unique(openers(batch))
    token = vocab.tokens[first[0]]
    is_named = any(x.name == token for y in attempt.samples for x in y.program.literals())
    is_only_first = times[first[0]] == len(batch) and not is_named
    is_a_start = is_special(token) or token == vocab.named_like(BOS) or is_only_first
    if len(first) == 1 and is_a_start and token not in (BOS, SEP, EOS, *roles.values()):
        roles[BOS] = token
    return tuple(roles.items())


def _in_vocab(attempt: _Attempt, vocab: Vocab) -> _Attempt | None:
    """Return the attempt with the tokens in other roles, unless a program rules those out."""
    try:
        return replace(attempt, samples=[x.with_roles_of(vocab) for x in attempt.samples])
    except ProgramError:
        return None


def _refuse_masked_padding(given: Batch, attempts: list[_Attempt]) -> None:
    """Refuse a model whose padding is masked but takes up positions, which no split can hold."""
    leading = padding(given)[0]
    for attempt in (x for x in attempts if x.ends.drops_leading and len(x.batch) == len(given)):
        added = attempt.batch.lengths - replace(attempt.ends, adds_start=False).apply(given).lengths
        room = attempt.model.cfg.n_ctx - attempt.batch.lengths
        batch = attempt.batch.with_offsets(np.clip(leading - added, 0, room))
        masked = replace(attempt, samples=[x.of(batch) for x in attempt.samples])
        if batch.offsets.any() and masked.agreement >= AGREES.level:
            raise InputError(
                f"the model gives the program's answers only if {given.vocab.named_like(PAD)} is "
                "masked and still takes up positions, which an analysis cannot do; give inputs "
                "that fill their rows, and so have no padding at the start"
            )


def _changes_only_our_tokens(ends: Ends, vocab: Vocab) -> bool:
    drops = ends.drops_leading or ends.drops_trailing
    return (PAD in vocab or not drops) and (BOS in vocab or not ends.adds_start)


def _same_answers(one: _Attempt, other: _Attempt) -> float:
    """Return the share of the model's answers that are the same in both."""

    def places(sample: Sample) -> Int[np.ndarray, "answered"]:
        # Counted from the last answer of the sequence, since their starts differ.
        ends = np.searchsorted(sample.sequence, sample.sequence, side="right")
        return (ends - np.arange(len(ends))) * len(sample.batch) + sample.sequence

    (ours,), (theirs,) = one.samples, other.samples
    _, here, there = np.intersect1d(places(ours), places(theirs), return_indices=True)
    same = Scorer(one.model, ours).answers[here] == Scorer(one.model, theirs).answers[there]
    return float(same.mean()) if len(same) else 0.0


def _foresight(attempt: _Attempt) -> float:
    """Return the share of the model's answers that are the next token of the input."""
    (sample,), batch = attempt.samples, attempt.batch
    has_next = ~batch.is_last[sample.answered]
    if sample.readout.mode != "token" or sample.readout.classes or not has_next.any():
        return 0.0
    following = batch.vocab.id_array[batch.symbols[sample.answered[has_next] + 1]]
    return float(np.mean(Scorer(attempt.model, sample).answers[has_next] == following))


def _confidence(attempt: _Attempt) -> float:
    return float(Scorer(attempt.model, attempt.samples[0]).confidence.mean())


def _role_notes(vocab: Vocab) -> list[str]:
    found = [f"The program reads {token} as it would {role}." for role, token in vocab.roles]
    if vocab.skips_padding:
        found.append(
            f"The program does not count the {vocab.token_for(PAD)} that an input opens with."
        )
    return found


def _tried(attempts: list[_Attempt], figures: list[float], chosen: _Attempt, measure: str) -> str:
    listed = "; ".join(
        f"{figure:.1%} {_wording(x, attempts)}{' (used)' if x is chosen else ''}"
        for x, figure in zip(attempts, figures, strict=True)
    )
    return f"Each reading of the inputs was tried before the test, by {measure}: {listed}."


def _wording(attempt: _Attempt, among: list[_Attempt]) -> str:
    """Say how an attempt differs from the others."""
    own, others = _features(attempt), [*map(_features, among)]
    return ", ".join(x for k, x in enumerate(own) if any(y[k] != x for y in others))


def _features(attempt: _Attempt) -> list[str]:
    ends, vocab = attempt.ends, attempt.batch.vocab
    pad, start = vocab.named_like(PAD), vocab.named_like(BOS)
    leading = "kept but not counted" if vocab.skips_padding else "kept"
    roles = " and ".join(f"{token} as {role}" for role, token in vocab.roles)
    return [
        f"with leading {pad} {'dropped' if ends.drops_leading else leading}",
        f"with trailing {pad} {'dropped' if ends.drops_trailing else 'kept'}",
        f"with {start} added" if ends.adds_start else f"with no {start} added",
        f"with {roles or 'each token as itself'}",
    ]


def _undecided(attempts: list[_Attempt], alike: float) -> str:
    flags = []
    if len({x.ends.adds_start for x in attempts}) > 1:
        flags.append("--add-bos or --no-add-bos")
    if len({replace(x.ends, adds_start=False) for x in attempts}) > 1:
        flags.append("--keep-padding or --no-keep-padding")
    listed = "; ".join(_wording(x, attempts) for x in attempts)
    return (
        f"the inputs have several readings ({listed}), and {1 - alike:.0%} of the model's answers "
        f"depend on which is taken; say how you run it, with {', and '.join(flags)}"
    )
