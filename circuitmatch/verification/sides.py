"""The two sides of a comparison, and the strings on which they are compared."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.printer import format_expr
from circuitmatch.crasp.readout import Readout
from circuitmatch.data.batch import Batch
from circuitmatch.data.vocab import BOS, EOS, PAD, SEP, is_special
from circuitmatch.errors import InputError
from circuitmatch.languages.automaton import Automaton
from circuitmatch.languages.programs import outputs_of
from circuitmatch.verification.circuit import FALSE, TRUE, StepCircuit
from circuitmatch.verification.grounding import GroundProgram
from circuitmatch.verification.question import BARRED, LONGEST, Question

Word = Sequence[str]


@dataclass(frozen=True)
class Matchup:
    question: Question
    answers: Callable[[Word], tuple[str, str]]
    """Of the two sides after a string. They come from the interpreter, not from the circuit."""
    scored: int
    """The node that is true where the answers are compared."""
    is_scored_at_start: bool
    """Whether they are compared on the empty string."""
    scope: str
    """What is compared and on which strings, in words."""


class ProgramSide:
    def __init__(self, circuit: StepCircuit, program: Program, readout: Readout) -> None:
        program.check_bounds(LONGEST, len(readout.vocab))
        self._program, self.readout = program, readout
        self.ground = GroundProgram(circuit, program, readout)
        self.outputs = self.ground.outputs()
        self.scored = self.ground.test(readout.where, {}) if readout.where else TRUE
        if not readout.where and readout.mode != "label":
            self.scored = circuit.negation(circuit.add("token", (), EOS))
        self.has_start = BOS in readout.vocab

    def answer(self, word: Word) -> str:
        readout = self.readout
        trace = self._program.run(Batch.from_tokens(readout.vocab, [list(word) or [BOS]]))
        columns = readout.predictions(trace, np.flatnonzero(trace.batch.is_last)).indices.tolist()
        return answer_text(readout, columns)

    def is_scored_at_start(self) -> bool:
        return self.has_start and bool(self.readout.scored(self._program.run(BOS))[0])


def answer_text(readout: Readout, columns: list[int]) -> str:
    """Return the answer that these logits make, in a form that does not depend on their order."""
    if readout.mode == "label":
        return _text("label", ["true"] * (columns == [1]))
    names = dict(zip(readout.names.ids, readout.names.tokens, strict=True))
    return _text(readout.mode, [names.get(x, f"id {x}") for x in columns])


def against_language(program: Program, automaton: Automaton, only_prefixes: bool) -> Matchup:
    """With `only_prefixes`, next tokens are compared only while the string can become a member."""
    circuit, (predict, readout) = StepCircuit(), _reading(program, automaton)
    side, wanted = ProgramSide(circuit, program, readout), outputs_of(automaton, predict)
    # A program that is read at <sep> or <eos> gets that token after the string. The automaton's
    # states then have a copy, from which nothing follows.
    size, letters = len(automaton), len(automaton.alphabet)
    tested = _tested(circuit, [side.scored]) if readout.where else set()
    closing = [x for x in (SEP, EOS) if x in tested]
    moves = np.full((size * (1 + bool(closing)), letters + len(closing)), BARRED)
    moves[:size, :letters], moves[:size, letters:] = (
        automaton.moves,
        size + np.arange(size)[:, None],
    )
    only_prefixes = only_prefixes and predict == "next" and automaton.dead is not None
    if only_prefixes:
        moves[moves == automaton.dead] = BARRED
    outputs = {
        name: circuit.add("state", (), frozenset([*states, *(x + size for x in states)]))
        for name, states in wanted.items()
    }
    differs = circuit.all_of([side.scored, _unlike(circuit, side.outputs, outputs)])

    def answers(word: Word) -> tuple[str, str]:
        state = automaton.states(x for x in word if x not in closing)[-1]
        return side.answer(word), _text(readout.mode, [x for x in wanted if state in wanted[x]])

    what = {"accept": "membership", "state": "the state", "next": "the tokens that may come next"}
    strings = "prefix of a member" if only_prefixes else "string"
    return Matchup(
        Question(circuit, differs, (*automaton.alphabet, *closing), moves),
        answers,
        side.scored,
        side.is_scored_at_start(),
        _scope(what[predict], strings, automaton.alphabet, [side]),
    )


def against_program(first: Program, second: Program, is_reference: bool = False) -> Matchup:
    """Compare wherever either is scored.

    If the second `is_reference`, compare on inputs with at most one `<sep>`, where both are scored
    and the second has an answer.
    """
    circuit = StepCircuit()
    own, other = sides = [ProgramSide(circuit, x, Readout.of(x)) for x in (first, second)]
    if own.readout.mode != other.readout.mode:
        raise InputError(
            f"one program has score {own.readout.mode} and the other score {other.readout.mode}, "
            "so their answers cannot be compared"
        )
    scored = circuit.any_of([own.scored, other.scored])
    is_at_start = own.is_scored_at_start() or other.is_scored_at_start()
    if is_reference:
        answered = circuit.any_of(other.outputs.values()) if own.readout.mode == "token" else TRUE
        scored, is_at_start = circuit.all_of([own.scored, other.scored, answered]), False
    differs = circuit.all_of([scored, _unlike(circuit, own.outputs, other.outputs)])
    # A special token is an input only if one of the programs looks at it.
    wheres = [x.scored for x in sides if x.readout.where]
    tested = _tested(circuit, [TRUE, *wheres, *own.outputs.values(), *other.outputs.values()])
    shared = [
        x for x in own.readout.vocab.tokens if x in other.readout.vocab and x not in (BOS, PAD)
    ]
    for token in sorted(_tested(circuit, [TRUE, *wheres]) - {*shared, BOS, PAD}):
        raise InputError(
            f"one program is scored by the token {token}, and the other does not have it; add it "
            "to that one's vocab line"
        )
    tokens = tuple(x for x in shared if x in tested or not is_special(x))
    # The states are: at first, after <eos>, and after the only <sep>.
    moves = np.array([[0], [BARRED], [2]]).repeat(len(tokens), 1)
    if EOS in tokens:
        moves[[0, 2], tokens.index(EOS)] = 1
    if SEP in tokens and is_reference:
        moves[[0, 2], tokens.index(SEP)] = 2, BARRED
    has_start = own.has_start and other.has_start
    return Matchup(
        Question(circuit, differs, tokens, moves),
        lambda word: (own.answer(word), other.answer(word)),
        scored,
        has_start and is_at_start,
        _scope("the answer", "string", tokens, sides),
    )


def _reading(program: Program, automaton: Automaton) -> tuple[str, Readout]:
    """Return what the program says of a language, and how that is read."""
    last = program.steps[-1]
    is_label = last.is_boolean and not last.indices
    if program.outputs or not is_label:
        readout = Readout.of(program, default_mode=None if program.classes else "set")
        if readout.mode == "set" and not program.classes:
            return "next", readout
        if readout.mode == "token" and set(readout.names.tokens) == set(automaton.names):
            return "state", readout
        if readout.mode != "label":
            raise InputError(
                f"{program.name or 'the program'} has score {readout.mode} over "
                f"{str(readout.names)[:60]}, and a language says nothing of those. Give a Boolean "
                "last step and no predict lines for membership, score set for the next tokens, or "
                f"the classes {' '.join(automaton.names)[:60]} for the state"
            )
    where = program.scoring.where if program.scoring else None
    return "accept", Readout.of(replace(program, scoring=s.Scoring("label", where)))


def _unlike(circuit: StepCircuit, own: dict[str, int], other: dict[str, int]) -> int:
    names = sorted({*own, *other})
    return circuit.any_of([circuit.unlike(own.get(x, FALSE), other.get(x, FALSE)) for x in names])


def _tested(circuit: StepCircuit, outputs: list[int]) -> set[str]:
    nodes = (circuit.nodes[x] for x in circuit.feeding(outputs))
    return {x.value for x in nodes if x.kind == "token"}


def _text(mode: str, names: Iterable[str]) -> str:
    listed = sorted(set(names))
    if mode == "set":
        return f"{{{' '.join(listed)}}}"
    if mode == "label":
        return "true" if listed else "false"
    return listed[0] if len(listed) == 1 else "no answer"


def _scope(what: str, strings: str, tokens: Sequence[str], sides: list[ProgramSide]) -> str:
    if not all(x.has_start for x in sides):
        strings = f"non-empty {strings}"
    text = f"{what}, after every {strings} over {' '.join(tokens)[:200]}"
    wheres = [x.readout.where for x in sides if x.scored != TRUE]
    if len(wheres) < len(sides) or None in wheres:
        return text
    return f"{text}, where {' or '.join(dict.fromkeys(map(format_expr, filter(None, wheres))))}"
