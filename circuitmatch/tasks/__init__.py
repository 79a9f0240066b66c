"""Built-in tasks: the only part of the package that knows any task by name."""

from circuitmatch.errors import InputError, suggest
from circuitmatch.tasks import algorithmic, languages
from circuitmatch.tasks.task import Task

__all__ = ["Task", "get", "names"]

_TASKS = {task.name: task for task in (*algorithmic.TASKS, *languages.TASKS)}


def names() -> list[str]:
    return sorted(_TASKS)


def get(name: str) -> Task:
    if name.lower() not in _TASKS:
        raise InputError(
            f"there is no built-in task {name} (they are {', '.join(names())})"
            + suggest(name, names())
        )
    return _TASKS[name.lower()]
