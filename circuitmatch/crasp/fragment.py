"""Which fragment of C-RASP a program is in, and so what the paper's theorems say of it."""

from dataclasses import dataclass

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.program import Program


@dataclass(frozen=True)
class Fragment:
    """Only what an output depends on is considered. Another program for the task may need less."""

    periodic: tuple[str, ...]
    """The steps that test the position."""
    local: tuple[str, ...]
    """The steps that count at fixed distances."""
    depth: int
    """How deeply counts are nested."""
    unused: tuple[str, ...]

    @property
    def name(self) -> str:
        return ", ".join(x for x in ("periodic", "local") if getattr(self, x)) or "plain"

    @property
    def needs_positions(self) -> bool:
        """If so, generalization is predicted with learned positions only; else also with none."""
        return bool(self.periodic or self.local)

    def __str__(self) -> str:
        lines = [f"Fragment: {self.name}", f"Depth: {self.depth}"]
        for label, steps in (
            ("Periodic", self.periodic),
            ("Local", self.local),
            ("Unused", self.unused),
        ):
            if steps:
                lines.append(f"{label}: {', '.join(steps)}")
        without = "not predicted by this program" if self.needs_positions else "predicted"
        lines.append("Length generalization with learned positions (APE): predicted")
        return "\n".join([*lines, f"Length generalization with no positions (NoPE): {without}"])


def fragment(program: Program) -> Fragment:
    is_label = program.scoring is not None and program.scoring.mode == "label"
    results = [x.expr for x in program.outputs if not is_label] or [s.Ref(program.steps[-1].name)]
    read = frozenset().union(*(expr.steps for expr in results))
    live = read.union(*(program.ancestors[name] for name in read))
    depths: dict[str, int] = {}

    def depth(expr: s.Expr) -> int:
        inner = (
            depths[expr.name]
            if isinstance(expr, s.Ref)
            else max(map(depth, expr.children), default=0)
        )
        return inner + (isinstance(expr, s.Count) and expr.far != 0)

    for step in program.steps:
        depths[step.name] = depth(step.expr)
    lines = [(x.name, x.expr) for x in program.steps if x.name in live] + [
        ("predict", x) for x in results
    ]
    periodic, local = (
        tuple(dict.fromkeys(name for name, expr in lines if any(map(test, expr.walk()))))
        for test in (_is_periodic, _is_local)
    )
    unused = tuple(step.name for step in program.steps if step.name not in live)
    return Fragment(periodic, local, max(map(depth, results)), unused)


def _is_periodic(expr: s.Expr) -> bool:
    return isinstance(expr, s.Periodic) and expr.modulus > 1


def _is_local(expr: s.Expr) -> bool:
    """Return whether a count needs a distance.

    `j < i` is the whole prefix less the current position, and `j = i` is that position, so neither
    needs a distance. Any other window is a sum of counts at fixed distances.
    """
    return isinstance(expr, s.Count) and (expr.near, expr.far) not in ((0, None), (1, None), (0, 0))
