"""What a program's graph says about its steps, whatever the inputs."""

import math
from collections.abc import Collection

from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.program import Program
from circuitmatch.crasp.readout import Readout


def gathers(step: s.Step) -> bool:
    """Return whether it needs more than the current token and earlier steps at this position."""
    return step.expr.has(s.Count) or step.expr.has(s.Periodic)


def uses(program: Program, name: str, kind: type[s.Expr]) -> bool:
    return any(step.expr.has(kind) for step in program.lineage(name))


def restates_token(program: Program, name: str) -> bool:
    return not any(map(gathers, program.lineage(name)))


def counts_tokens(program: Program, step: s.Step) -> bool:
    """Return whether it has a count, and so may read earlier tokens, and does read some token."""
    return step.expr.has(s.Count) and uses(program, step.name, s.IsToken)


def remembers(program: Program, name: str) -> bool:
    """Return whether it rests on a count of tokens that goes back to the start."""
    steps = (x for x in program.lineage(name) if counts_tokens(program, x))
    return any(isinstance(x, s.Count) and x.far is None for step in steps for x in step.expr.walk())


def is_only_tested(program: Program, readout: Readout, name: str) -> bool:
    """Return whether every reader of a count asks only if it is zero."""
    tests = ((">=", 1), (">", 0), ("==", 0), ("!=", 0), ("<", 1), ("<=", 0))
    exprs = [*(x.expr for x in program.steps), *(x.expr for x in readout.outputs)]
    nodes = [node for expr in exprs for node in expr.walk()]
    uses = sum(isinstance(x, s.Ref) and x.name == name for x in nodes)
    for node in nodes:
        match node:
            case s.Compare(op, s.Ref(read), s.Number(limit)) if read == name:
                uses -= (op, limit) in tests
    return not uses


def reaching_output(program: Program, readout: Readout, cut: Collection[str] = ()) -> list[str]:
    """Return the steps that an output depends on, other than through the steps in `cut`."""
    live = set(readout.steps)
    for step in reversed(program.steps):
        if step.name in live and step.name not in cut:
            live |= step.expr.steps
    return [step.name for step in program.steps if step.name in live and step.name not in cut]


def counted(program: Program, readout: Readout) -> frozenset[str]:
    """Return steps that reach an output at later positions, through the body of a count."""
    live = [program.step(name).expr for name in reaching_output(program, readout)]
    nodes = (node for expr in (*live, *(x.expr for x in readout.outputs)) for node in expr.walk())
    direct = frozenset().union(*(node.steps for node in nodes if isinstance(node, s.Count)))
    return direct.union(*(program.ancestors[name] for name in direct))


def before(program: Program, names: Collection[str]) -> frozenset[str]:
    """Return the other steps that these depend on."""
    return frozenset().union(*(program.ancestors[name] for name in names)).difference(names)


def readers(program: Program, names: Collection[str]) -> list[s.Step]:
    """Return the other steps that name any of these."""
    return [x for x in program.steps if x.name not in names and not x.expr.steps.isdisjoint(names)]


def period(program: Program) -> int:
    """Return the least shift of the positions that leaves every test of `i` as it is."""
    exprs = [*(x.expr for x in program.steps), *(x.expr for x in program.outputs)]
    if program.scoring and program.scoring.where:
        exprs.append(program.scoring.where)
    return math.lcm(*(x.modulus for y in exprs for x in y.walk() if isinstance(x, s.Periodic)))


def has_window(program: Program) -> bool:
    """Return whether a count needs a distance. One that only leaves out its own token does not."""
    counts = (x for expr in program.expressions for x in expr.walk() if isinstance(x, s.Count))
    return any(x.far or x.near > 1 for x in counts)
