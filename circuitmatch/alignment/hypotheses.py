"""What a program's structure says about where its steps can be, and which can share a site."""

from collections.abc import Collection

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import Readout

Steps = tuple[str, ...]
"""Steps that are swapped together, in the program's order."""


def gathers(step: s.Step) -> bool:
    """Whether it needs more than the current token and earlier steps at this position."""
    return step.expr.has(s.Count) or step.expr.has(s.Periodic)


def uses(program: Program, name: str, kind: type[s.Expr]) -> bool:
    return any(step.expr.has(kind) for step in program.lineage(name))


def restates_token(program: Program, name: str) -> bool:
    return not any(map(gathers, program.lineage(name)))


def is_elementary(program: Program, name: str, ignored: Collection[str]) -> bool:
    """Whether it rests on one count or position test at most, so that no algorithm hides in it."""
    nodes = [n for x in program.lineage(name) if x.name not in ignored for n in x.expr.walk()]
    gathered = {node for node in nodes if isinstance(node, s.Count | s.Periodic)}
    return len(gathered) <= 1 and not any(isinstance(node, s.Quantifier) for node in nodes)


def reaching_output(program: Program, readout: Readout) -> list[str]:
    live = readout.steps.union(*(program.ancestors[name] for name in readout.steps))
    return [step.name for step in program.steps if step.name in live]


def counted(program: Program, readout: Readout) -> frozenset[str]:
    """Steps that reach an output at later positions, through the body of a count."""
    live = [program.step(name).expr for name in reaching_output(program, readout)]
    nodes = (node for expr in (*live, *(x.expr for x in readout.outputs)) for node in expr.walk())
    direct = frozenset().union(*(node.steps for node in nodes if isinstance(node, s.Count)))
    return direct.union(*(program.ancestors[name] for name in direct))


def groups(program: Program, readout: Readout, among: Collection[str]) -> list[Steps]:
    """Steps that one site may hold together.

    They are the inputs of a step or of the output, the nearest counts behind those inputs,
    and the counts that are nested equally deep.
    """
    nearest: dict[str, frozenset[str]] = {}
    depth: dict[str, int] = {}

    def behind(inputs: frozenset[str]) -> frozenset[str]:
        return frozenset().union(*(nearest[name] for name in inputs))

    for step in program.steps:
        own = gathers(step)
        nearest[step.name] = frozenset([step.name]) if own else behind(step.expr.steps)
        depth[step.name] = own + max((depth[name] for name in step.expr.steps), default=0)
    inputs = [*(step.expr.steps for step in program.steps), readout.steps]
    levels = [
        frozenset(x.name for x in program.steps if gathers(x) and depth[x.name] == level)
        for level in sorted(set(depth.values()))
    ]
    sets = [*inputs, *map(behind, inputs), *levels]
    ordered = (
        tuple(x.name for x in program.steps if x.name in g and x.name in among) for g in sets
    )
    return sorted((g for g in dict.fromkeys(ordered) if len(g) > 1), key=len)
