"""`decide`: whether a regular language has a program, and which."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from circuitmatch.arguments import MAX_SEED, check_range, checked
from circuitmatch.crasp import Program
from circuitmatch.crasp.fragment import fragment, fragment_name
from circuitmatch.errors import InputError, suggest
from circuitmatch.languages.criterion import MAX_WINDOW, Separation, is_counting, smallest_machine
from circuitmatch.languages.language import Language, read_language
from circuitmatch.languages.programs import PREDICTIONS, write_program
from circuitmatch.languages.witnesses import Witness

_MAX_LENGTH = 100_000
_MAX_TOKENS = 5_000_000
_SHOWN_LENGTH = 24


@dataclass(frozen=True, repr=False)
class Decision:
    """What the theory says of a language. `str` gives it in words."""

    language: Language
    predict: str
    counting: bool
    """Whether counts alone define the language, with no look even at the last token."""
    fragment: str | None
    """`plain`, `periodic`, `local` or `periodic, local`; None if no program was found."""
    program: Program | None
    """It is also None if there is a fragment, but the program is too large to write."""
    _finding: Separation = field(compare=False)
    _witness: Witness | None = field(compare=False)

    @checked
    def pairs(self, length: int, n: int = 1, seed: int = 0) -> list[tuple[list[str], list[str]]]:
        """Return `n` pairs of a member and a non-member, of up to `length` letters.

        The two differ in a few letters. If the language has no program, a model should give them
        one answer at length; if its program reads positions, a model without positions should.
        """
        if self._witness is None:
            raise InputError(
                "the language has a plain program, so a model need not confuse any strings"
            )
        check_range("length", length, 1, _MAX_LENGTH)
        check_range("n", n, 0, _MAX_TOKENS // (2 * length))
        check_range("seed", seed, 0, MAX_SEED)
        rng = np.random.default_rng(seed)
        return [self._witness.pair(length, rng) for _ in range(n)]

    def to_json(self) -> dict[str, Any]:
        """Return what `decide --json` prints."""
        automaton, machine = self.language.automaton, self._finding.machine
        found = fragment(self.program) if self.program else None
        confused = None
        if witness := self._witness:
            member, other = witness.pair(
                max(_SHOWN_LENGTH, witness.least), np.random.default_rng(0)
            )
            confused = {
                "states": [automaton.names[x] for x in witness.states],
                "after": [list(automaton.shortest[x]) for x in witness.states],
                "suffix": witness.suffix,
                "member": member,
                "non_member": other,
            }
        return {
            "alphabet": list(automaton.alphabet),
            "states": len(automaton),
            "predict": self.predict,
            "counting": self.counting,
            "fragment": self.fragment,
            "ape": True if machine else None,
            "nope": self.fragment == "plain",
            "period": machine and machine.period,
            "window": machine and machine.window,
            "tried": [{"period": x, "window": y} for x, y in self._finding.tried.items()],
            "confused": confused,
            "depth": found and found.depth,
            "layers": found and found.layers,
            "program": self.program and self.program.source,
        }

    def summary(self) -> str:
        """Return the findings in words, without the program."""
        about, spell = self.to_json(), self.language.automaton.spell
        lines = [
            f"Language: {str(self.language)[:200]}, over {' '.join(about['alphabet'])}",
            f"States of its minimal automaton: {about['states']}"
            + ("" if self.language.automaton.accepting else "; no string is a member"),
            f"Counts alone define it: {'yes' if self.counting else 'no'}",
            f"Fragment: {self._fragment_line()}",
            "Length generalization with learned positions (APE): "
            + ("predicted" if self.fragment else "not predicted, as no program was found"),
            "Length generalization with no positions (NoPE): "
            + ("predicted" if about["nope"] else "not predicted, as no plain program exists"),
        ]
        if confused := about["confused"]:
            first, second = (
                f"{x} (after {spell(y)})"
                for x, y in zip(confused["states"], confused["after"], strict=True)
            )
            who = "No plain program" if self.fragment else "No program that was tried"
            model = "So a model with no positions" if self.fragment else "If none exists, a model"
            text = (
                f"{who} tells the state {first} from {second}, though {spell(confused['suffix'])} "
                f"makes a member after only one of them. {model} should confuse long pairs like "
                "this:"
            )
            lines += ["", *textwrap.wrap(text, 100)]
            lines.append(f"  member:     {spell(confused['member'])}")
            lines.append(f"  non-member: {spell(confused['non_member'])}")
        if self.fragment and not self.program:
            lines += ["", "A program exists, but it is past the limits on what can be written."]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary() + (f"\n\n{self.program.source}" if self.program else "")

    def _fragment_line(self) -> str:
        machine, tried = self._finding.machine, self._finding.tried
        if machine is None:
            periods = {x: y for x, y in tried.items() if x > 1}
            text = f"none found, with a window of up to {tried[1]}"
            for window in sorted(set(periods.values()), reverse=True):
                listed = ", ".join(str(x) for x in sorted(periods) if periods[x] == window)
                text += f", or a period of {listed} and " + (
                    f"a window of up to {window}" if window else "no window"
                )
            return text + "; wider windows were too large to try" * (tried[1] < MAX_WINDOW)
        needs = [f"the position modulo {machine.period}"] * (machine.period > 1)
        needs += [f"a window of {machine.window} before the current token"] * (machine.window > 0)
        if not needs and not self.counting:
            needs = ["the current token"]
        return f"{self.fragment}, with {' and '.join(needs)}" if needs else str(self.fragment)


@checked
def decide(
    regex: Any, alphabet: str | Iterable[str] | None = None, predict: str = "accept"
) -> Decision:
    """Decide whether a regular language has a C-RASP program, and write it.

    Parameters
    ----------
    regex
        A regular expression in Python's syntax, which must match the whole string. Or an
        automaton: a `DFA` or `NFA` of automata-lib, a dictionary with its `transitions`,
        `initial_state` and `final_states`, or the path of such a `.json` file.
    alphabet
        The letters, as `"a b c"` or a list. By default, those that the language names.
    predict
        What the program gives at each position: `accept`, whether the prefix is a member; `state`,
        the state of the minimal automaton; or `next`, the tokens that may follow.

    Returns
    -------
    Decision
        It has `counting`, `fragment`, and the `program` or None. Where positions are needed or
        no program was found, `pairs(length)` gives strings that a model should confuse.

    Examples
    --------
    >>> found = cm.decide("(aa)*")
    >>> found.counting, found.fragment, found.program.run("a a a")["ACCEPT"].tolist()
    (False, 'periodic', [False, True, False])
    """
    if predict.lower() not in PREDICTIONS:
        hint = suggest(predict, PREDICTIONS)
        raise InputError(f"a program predicts accept, state or next, not {predict}{hint}")
    language, predict = read_language(regex, alphabet), predict.lower()
    finding = smallest_machine(language.automaton)
    name, program = None, None
    if machine := finding.machine:
        name = fragment_name(machine.period > 1, machine.window > 0)
        program = write_program(language, machine, predict)
    witness = Witness(language.automaton, finding.confused) if finding.confused else None
    counting = name == "plain" and is_counting(language.automaton)
    return Decision(language, predict, counting, name, program, finding, witness)
