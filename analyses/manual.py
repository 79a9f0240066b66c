"""Write `docs/reference.md` from the numpydoc docstrings of the public names.

python -m analyses.manual
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
PACKAGES = ["", ".probes", ".patching", ".tasks", ".training", ".compiler", ".theory", ".sweep"]
_START = """# Python reference

`python -m analyses.manual` writes this page from the docstrings. The examples assume
`import circuitmatch as cm`, the names of their own package, and the folder that
`circuitmatch examples` makes. [Python in notebooks](python.md) shows the parts together.
"""


def public() -> Iterator[tuple[str, str, Any]]:
    """Each public function and class, after its package and its name."""
    for package in (f"circuitmatch{x}" for x in PACKAGES):
        module = import_module(package)
        found = ((package, x, getattr(module, x)) for x in module.__all__)
        yield from (x for x in found if inspect.isfunction(x[2]) or inspect.isclass(x[2]))


def page() -> str:
    parts, last = [_START], None
    for package, name, value in public():
        if package != last:
            parts.append(f"## {package}\n")
        is_class, last = inspect.isclass(value), package
        parts += [f"### {name}\n", *([] if is_class else [f"`{name}{_signature(value)}`\n"])]
        parts += _sections(inspect.getdoc(value) or "")
        if is_class and (members := [*_fields(value), *_members(value)]):
            parts.append("\n".join(members) + "\n")
    return "\n".join(parts)


def _signature(function: Any) -> str:
    """Without the annotations, which the text explains."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function)))).body
    assert isinstance(node, ast.FunctionDef)
    for argument in (x for x in ast.walk(node.args) if isinstance(x, ast.arg)):
        argument.annotation = None
    return "({})".format(re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args)))


def _sections(docstring: str) -> Iterator[str]:
    summary, *rest = re.split(r"^(\w+)\n-{3,}\n", docstring, flags=re.M)
    yield summary.strip() + "\n"
    for title, text in zip(rest[::2], rest[1::2], strict=True):
        if title == "Examples":
            yield f"```pycon\n{text.strip()}\n```\n"
        else:
            items = re.findall(r"^(\S.*)\n((?: .*\n?)+)", text, re.M)
            yield f"**{title}**\n\n" + "".join(f"- `{x}`: {_line(y)}\n" for x, y in items)


def _fields(kind: type) -> Iterator[str]:
    """Those of a dataclass, each with the string that follows it."""
    (node,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(node, ast.ClassDef)
    for x, after in pairwise([*node.body, ast.Pass()]):
        if isinstance(x, ast.AnnAssign) and not (name := ast.unparse(x.target)).startswith("_"):
            default = f"={x.value.value!r}" if isinstance(x.value, ast.Constant) else ""
            text = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            yield f"- `{name}{default}`: {_line(text)}" if text else f"- `{name}{default}`"


def _members(kind: type) -> Iterator[str]:
    for name, member in vars(kind).items():
        is_value = isinstance(member, property | cached_property)
        is_method = inspect.isfunction(member) or isinstance(member, classmethod)
        if not name.startswith("_") and (is_value or is_method) and member.__doc__:
            text = re.split(r"\n\w+\n-{3,}\n", inspect.cleandoc(member.__doc__))[0]
            yield f"- `{name}{'' if is_value else _signature(member)}`: {_line(text)}"


def _line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
