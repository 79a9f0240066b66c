"""Tasks by name: the built-in ones, and users' own."""

import os
import runpy
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from circuitmatch.arguments import checked
from circuitmatch.crasp import Program, load_program
from circuitmatch.errors import InputError, brief, suggest
from circuitmatch.tasks import algorithmic, languages
from circuitmatch.tasks.regular import line_name, line_task
from circuitmatch.tasks.task import Task

FILES = "CIRCUITMATCH_TASKS"
"""An environment variable with Python files that define tasks. A sweep's processes inherit it."""

_PROGRAMS = Path(__file__).with_name("programs")
_BUILT_IN = {
    task.name: task
    if task.no_program
    else replace(task, program_path=_PROGRAMS / f"{task.name}.crasp")
    for task in (*algorithmic.TASKS, *languages.TASKS)
}
_own: dict[str, Task] = {}
_read: set[str] = set()


@checked
def register(task: Task) -> Task:
    """Make a task known by its name, in this process.

    Parameters
    ----------
    task
        Its name may not be that of a built-in task.

    Returns
    -------
    Task
        The same task.

    Examples
    --------
    >>> task = question_task("echo", ("a",), lambda rng, n: ["a"] * n, list, lambda n: 2 * n + 2)
    >>> register(task) is get("echo")
    True
    """
    if task.name.lower() in _BUILT_IN:
        raise InputError(f"{task.name} is a built-in task; give yours another name")
    _own[task.name.lower()] = task
    return task


def names() -> list[str]:
    """List the built-in and registered tasks.

    Returns
    -------
    list of str
        Their names.

    Examples
    --------
    >>> "unique_copy" in names()
    True
    """
    return list(_known())


@checked
def get(name: str) -> Task:
    """Look up a built-in or registered task.

    Parameters
    ----------
    name
        Its name, in any letter case.

    Returns
    -------
    Task
        The task.

    Examples
    --------
    >>> get("d2").alphabet
    ('a', 'b')
    """
    known = _known()
    if task := line_task(name):
        return task
    if name.lower() not in known:
        hint = (
            suggest(name, known) or "; circuitmatch tasks lists them, and --tasks FILE adds yours"
        )
        raise InputError(f"there is no built-in task {name}{hint}")
    return known[name.lower()]


def is_known(name: str) -> bool:
    return name.lower() in _known() or line_task(name) is not None


def are_one_task(named: Collection[str]) -> bool:
    """Return whether the names are the same, or those of tasks made of one regular language."""
    if len({name.lower() if name.lower() in _known() else name for name in named}) < 2:
        return True
    found = [get(name).language if is_known(name) else None for name in named]
    automata = {x and x.automaton.over(tuple(sorted(x.alphabet))) for x in found}
    return len(automata) == 1 and None not in automata


def task_name(program: Program) -> str | None:
    """Return the name of the task that draws a program's inputs, by either of the two lines."""
    return program.task or line_name(program)


def drawn_by(program: Program, task: Task | None) -> Program:
    """Return the program with the line that names this task, if there is such a line."""
    if task and task.language and line_task(task.name):
        return replace(program, task=None, language=task.language.text)
    return replace(program, task=task.name if task and is_known(task.name) else None, language=None)


def task_files() -> list[str]:
    return [x for x in os.environ.get(FILES, "").split(os.pathsep) if x]


def _known() -> dict[str, Task]:
    for path in task_files():
        if path not in _read:
            _read.add(path)
            try:
                defined = runpy.run_path(path).values()
            except Exception as error:  # The user's code can fail in any way.
                _read.remove(path)
                raise InputError(
                    f"cannot run {path}: {type(error).__name__}: {brief(error)}"
                ) from None
            for task in defined:
                if isinstance(task, Task) and task not in _BUILT_IN.values():
                    register(task)
    return _BUILT_IN | _own


def source_of(name: str | Path) -> Task | Program:
    """Return the task of that name, or else the program in that file."""
    path = Path(name)
    if str(name).lower() in names() or not (path.suffix or path.is_file()):
        return get(str(name))
    return load_program(path)
