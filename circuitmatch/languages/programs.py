"""The program for a language: for membership, for the state, or for the tokens that may follow."""

import textwrap

from circuitmatch.crasp import Program, parse_program
from circuitmatch.data.vocab import BOS, EOS, PAD, SEP, Vocab, quote
from circuitmatch.errors import ProgramError
from circuitmatch.languages.automaton import Automaton
from circuitmatch.languages.language import Language
from circuitmatch.languages.machine import Machine
from circuitmatch.languages.synthesis.search import synthesize
from circuitmatch.languages.synthesis.writing import Script

PREDICTIONS = {
    "accept": "Whether the string so far is in",
    "state": "The state of the minimal automaton of",
    "next": "The tokens that may come next in",
}


def outputs_of(automaton: Automaton, predict: str) -> dict[str, set[int]]:
    """Return each output, with the states in which it is true."""
    states = range(len(automaton))
    if predict == "accept":
        return {"true": set(automaton.accepting)}
    if predict == "state":
        return {automaton.names[x]: {x} for x in states}
    letters = {
        x: {y for y in states if x in automaton.continuations(y)} for x in automaton.alphabet
    }
    return letters | {EOS: set(automaton.accepting)}


def write_program(language: Language, machine: Machine, predict: str) -> Program | None:
    """Return the program, or None if it is past the limits on work and on a program's size."""
    automaton = language.automaton
    outputs = outputs_of(automaton, predict)
    distinct = list(dict.fromkeys(map(frozenset, outputs.values())))
    if (solution := synthesize(machine, distinct)) is None:
        return None
    script = Script(solution)
    tests = dict(zip(distinct, map(script.test, solution.sketch.outputs), strict=True))
    # The tokens of the built-in tasks, so that a model of one can be analysed with this.
    specials = (BOS, SEP, EOS, PAD) if predict == "next" else (BOS,)
    head = [
        *(f"// {x}" for x in textwrap.wrap(f"{PREDICTIONS[predict]} {language}"[:400], 96)),
        f"vocab {Vocab.of((*automaton.alphabet, *specials))}",
        *([f"classes {' '.join(map(quote, automaton.names))}"] if predict == "state" else []),
        f"language {language.text}",
    ]
    if predict == "accept":
        steps = script.lines([("ACCEPT", tests[distinct[0]], "")])
        tail = ["score label where true"]
    else:
        # A program has a step at least.
        steps = script.lines([] if script.steps else [("ALWAYS", "true", "")])
        tail = [f"predict {quote(x)} when {tests[frozenset(y)]}" for x, y in outputs.items()]
        if predict == "state":
            words = (automaton.spell(automaton.shortest[x]) for x in range(len(automaton)))
            tail = [f"{x}  // As after {y}." for x, y in zip(tail, words, strict=True)]
        tail.append(f"score {'token' if predict == 'state' else 'set'} where true")
    try:
        return parse_program("\n\n".join(map("\n".join, (head, steps, tail))) + "\n")
    except ProgramError as error:
        if "at most" not in error.cause and "nests over" not in error.cause:
            raise
        return None
