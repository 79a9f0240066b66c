"""Pairs of programs that give the same answers by different steps.

A template writes the Boolean `W` in two ways, and `lookalikes` puts both into one random program.
The steps that only the tested program has are named `X` and `Y`.
"""

import random
from collections.abc import Callable, Iterator

import numpy as np

import circuitmatch as cm
from analyses.programs import Draft

Ways = tuple[list[str], list[str]]
"""The lines that the model runs, and those that it is tested against."""
MOST_STEPS = 9


def lookalikes(kind: str, rng: random.Random) -> Iterator[tuple[cm.Program, cm.Program]]:
    """Endless pairs of a program for a model to run, and one to test that model against."""
    while True:
        # It is drawn once for many tries, or the small programs that pass easily would prevail.
        setting = rng.choice(["alone", "joined", "joined", "counted"])
        for _ in range(30):
            draft = Draft(rng, 1)
            # The term that cancels needs a letter that neither count has.
            if kind == "cancelling" and len(draft.letters) < 3:
                continue
            ways = TEMPLATES[kind](draft)
            rest = _surroundings(draft, setting)
            last = "Z" if rest else "W"
            texts = [[*draft.lines, *way, *rest] for way in ways]
            if max(map(len, texts)) - 1 > MOST_STEPS:
                continue
            if (run := draft.finished(texts[0], last)) and (
                other := draft.finished(texts[1], last)
            ):
                yield run, other
                break


def _surroundings(draft: Draft, setting: str) -> list[str]:
    rng = draft.rng
    if setting == "joined":
        return [f"Z := W {rng.choice(['and', 'or'])} {draft.boolean(1, rng.randint(0, 1))}"]
    if setting == "counted":
        return [
            f"K := #[{_window(0, rng.choice([None, 3, 5]))}] W",
            f"Z := K >= {rng.randint(2, 4)}",
        ]
    return []


def _sum(draft: Draft) -> Ways:
    """The count is split by letter or by distance."""
    rng, (a, b, *_) = draft.rng, _tokens(draft)
    far = rng.choice([None, None, rng.randint(2, 6)])
    window = _window(0, far)
    if len(draft.letters) > 2 and rng.random() < 0.7:
        whole, x, y = (f"#[{window}] {body}" for body in (f"({a} or {b})", a, b))
    else:
        cut = rng.randint(1, (far or 5) - 1)
        whole, x, y = (f"#[{_window(*ends)}] {a}" for ends in ((0, far), (0, cut), (cut + 1, far)))
    test = f"{rng.choice(['>=', '<'])} {_middle(draft, whole)}"
    end = rng.choice([["S := X + Y", f"W := S {test}"], [f"W := X + Y {test}"]])
    return [f"S := {whole}", f"W := S {test}"], [f"X := {x}", f"Y := {y}", *end]


def _or(draft: Draft) -> Ways:
    """One of two things occurs in a window, or neither does."""
    rng, (a, b, *_) = draft.rng, _tokens(draft)
    near = rng.randint(1, 3)
    if len(draft.letters) > 2 and rng.random() < 0.7:
        window = _window(near, near + rng.choice([0, 0, 1]))
        whole, x, y = (f"#[{window}] {body}" for body in (f"({a} or {b})", a, b))
    else:
        windows = (near, near + 1), (near, near), (near + 1, near + 1)
        whole, x, y = (f"#[{_window(*ends)}] {a}" for ends in windows)
    test, op = rng.choice([(">= 1", "or"), (">= 1", "or"), ("== 0", "and")])
    guard = f"{rng.choice(['and', 'or'])} {draft.token()}"
    tested = [f"X := {x} {test}", f"Y := {y} {test}", f"W := (X {op} Y) {guard}"]
    return [f"S := {whole} {test}", f"W := S {guard}"], tested


def _shifted(draft: Draft) -> Ways:
    """One program tests a window and fetches the result a position later. The other looks back."""
    guarded = draft.rng.random() < 0.5
    fetched, direct = _fetched_and_direct(draft, guarded)
    return (
        _named(fetched, direct) if guarded or draft.rng.random() < 0.5 else _named(direct, fetched)
    )


def _ingredients(draft: Draft) -> Ways:
    """The model joins its tests at once. The program joins two first, here or a position back."""
    rng = draft.rng
    if rng.random() < 0.5:
        fetched, direct = _fetched_and_direct(draft, guarded=True)
        return _named(direct, fetched)
    p, q, r = (rng.choice(["", "not "]) + draft.boolean(1, 0) for _ in range(3))
    op = rng.choice(["and", "or"])
    return [f"W := {p} {op} {q} {op} {r}"], [f"X := {p} {op} {q}", f"W := X {op} {r}"]


def _cancelling(draft: Draft) -> Ways:
    """Two counts are compared, and the program adds the same term to both."""
    rng = draft.rng
    a, b, c, *_ = _tokens(draft)
    window = _window(0, rng.choice([None, None, rng.randint(3, 6)]))
    modulus = rng.choice([rng.randint(2, 4), rng.randint(11, 23)])
    period = f"j % {modulus} == {rng.randrange(modulus)}"
    term = rng.choice([c, f"({c} and {period})", f"({c} and {period})"])
    op = rng.choice([">", ">=", "<", "<="])
    plain = [f"U := #[{window}] {a}", f"V := #[{window}] {b}", f"W := U {op} V"]
    padded = [f"X := #[{window}] ({a} or {term})", f"Y := #[{window}] ({b} or {term})"]
    return plain, [*padded, f"W := X {op} Y"]


def _fetched_and_direct(draft: Draft, guarded: bool) -> Ways:
    """The step `U` of the first is the step `U` of the second, one position earlier."""
    rng, a, b = draft.rng, draft.token(), draft.token()
    near, width = rng.randint(1, 2), rng.choice([0, 0, 1, 2, 3])
    early, late = (f"#[{_window(n, n + width)}] {a}" for n in (near, near + 1))
    test = f">= {rng.randint(1, width // 2 + 1)}"
    first, holds = (f"U := {{}} {test}", "U") if width == 0 else ("U := {}", f"U {test}")
    end = f"W := R {rng.choice(['and', 'or'])} {draft.token()}"
    if not guarded:
        fetched = [first.format(early), f"R := #[j = i - 1] ({holds}) >= 1", end]
        return fetched, [first.format(late), end.replace("R", holds, 1)]
    op = rng.choice(["and", "or"])
    fetched = [first.format(early), f"R := #[j = i - 1] ({holds} {op} {b}) >= 1", end]
    joined = end.replace("R", f"({holds} {op} V)", 1)
    return fetched, [first.format(late), f"V := #[j = i - 1] {b} >= 1", joined]


def _named(run: list[str], tested: list[str]) -> Ways:
    return run, [line.replace("U", "X") for line in tested]


def _tokens(draft: Draft) -> list[str]:
    return [f"Q_{x}" for x in draft.rng.sample(draft.letters, len(draft.letters))]


def _window(near: int, far: int | None) -> str:
    if near == far:
        return f"j = i - {near}"
    return (f"j <= i - {near}" if near else "j <= i") + (f", j >= i - {far}" if far else "")


def _middle(draft: Draft, count: str) -> int:
    """A threshold that the count reaches about half of the time."""
    values = cm.parse_program(f"{draft.lines[0]}\nS := {count}").run(draft.batch)["S"]
    return max(int(np.quantile(values[draft.cells], draft.rng.uniform(0.35, 0.7))), 1)


TEMPLATES: dict[str, Callable[[Draft], Ways]] = {
    "sum": _sum,
    "or": _or,
    "shifted": _shifted,
    "ingredients": _ingredients,
    "cancelling": _cancelling,
}
