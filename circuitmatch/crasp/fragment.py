"""Which fragment of C-RASP a program is in, and so what the paper's theorems say of it."""

from dataclasses import dataclass

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.structure import uses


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
    layers: int
    """Of a transformer in which a head takes each count, and an MLP the logic between counts."""

    @property
    def name(self) -> str:
        return fragment_name(bool(self.periodic), bool(self.local))

    @property
    def needs_positions(self) -> bool:
        """If so, generalization is predicted with learned positions only; else also with none."""
        return bool(self.periodic or self.local)

    def __str__(self) -> str:
        lines = [f"Fragment: {self.name}", f"Depth: {self.depth}", f"Layers: {self.layers}"]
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


def fragment_name(is_periodic: bool, is_local: bool) -> str:
    return ", ".join(["periodic"] * is_periodic + ["local"] * is_local) or "plain"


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
    return Fragment(periodic, local, max(map(depth, results)), unused, _layers(program, results))


def _layers(program: Program, results: list[s.Expr]) -> int:
    """Count sublayers: the embedding is 0, a layer's heads are odd, and its MLP is even."""
    ready: dict[str, tuple[int, int]] = {}

    def sublayers(expr: s.Expr) -> tuple[int, int]:
        """Return the last head that it needs, and the sublayer after which a head can read it."""
        if isinstance(expr, s.Ref):
            return ready[expr.name]
        inner = [sublayers(x) for x in expr.children]
        head, readable = (max((x[k] for x in inner), default=0) for k in (0, 1))
        if isinstance(expr, s.Count) and expr.far != 0:
            head = readable + 1 + readable % 2
            return head, head
        is_linear = isinstance(expr, s.Not | s.Count) or _tests_one_position(expr)
        if is_linear or not expr.children or not (head or _reads_position(program, expr)):
            return head, readable
        return head, max(head + 1, 2)

    for step in program.steps:
        ready[step.name] = sublayers(step.expr)
    return max(1, *((sublayers(x)[0] + 1) // 2 for x in results))


def _tests_one_position(expr: s.Expr) -> bool:
    """Return whether it is like PRED, whose count is 0 or 1 and so is already the Boolean."""
    match expr:
        case s.Compare(_, s.Count(_, near, far), s.Number()):
            return near == far
    return False


def _reads_position(program: Program, expr: s.Expr) -> bool:
    return expr.has(s.Periodic) or any(uses(program, x, s.Periodic) for x in expr.steps)


def _is_periodic(expr: s.Expr) -> bool:
    return isinstance(expr, s.Periodic) and expr.modulus > 1


def _is_local(expr: s.Expr) -> bool:
    """Return whether a count needs a distance.

    `j < i` is the whole prefix less the current position, and `j = i` is that position, so neither
    needs a distance. Any other window is a sum of counts at fixed distances.
    """
    return isinstance(expr, s.Count) and (expr.near, expr.far) not in ((0, None), (1, None), (0, 0))
