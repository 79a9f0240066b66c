"""Tasks: the only part of the package that knows any by name."""

from circuitmatch.tasks.algorithmic import question_task
from circuitmatch.tasks.registry import get, names, register
from circuitmatch.tasks.regular import language_task
from circuitmatch.tasks.task import Defaults, Task

__all__ = ["Defaults", "Task", "get", "language_task", "names", "question_task", "register"]
