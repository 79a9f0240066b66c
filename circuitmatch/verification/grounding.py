"""Writing a program out as a circuit, with a node for each member of a family."""

from collections.abc import Iterator, Mapping
from itertools import product

from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import Readout
from circuitmatch.errors import InputError
from circuitmatch.verification.circuit import FALSE, TRUE, StepCircuit, WeightedSum

MAX_WORK = 400_000

Bindings = Mapping[str, str]
"""The token that each index stands for."""


class GroundProgram:
    def __init__(self, circuit: StepCircuit, program: Program, readout: Readout) -> None:
        self._circuit, self._readout, self._work = circuit, readout, 0
        self._tests: dict[tuple[str, ...], int] = {}
        self._integers: dict[tuple[str, ...], WeightedSum] = {}
        live = readout.steps.union(readout.where.steps if readout.where else ())
        live = live.union(*(program.ancestors[name] for name in live))
        for step in (x for x in program.steps if x.name in live):
            for bound in self._bindings(*step.indices):
                member = step.name, *bound.values()
                if step.is_boolean:
                    self._tests[member] = self.test(step.expr, bound)
                else:
                    self._integers[member] = self._integer(step.expr, bound)

    def outputs(self) -> dict[str, int]:
        """Return where each token or class is predicted. Several for one token are no answer."""
        circuit, readout = self._circuit, self._readout
        ways: dict[str, list[int]] = {}
        for output in readout.outputs:
            for bound in self._bindings(*[output.index] if output.index else []):
                name = _token(output.token, bound)
                if readout.mode == "label" or name in readout.names:
                    ways.setdefault(name, []).append(self.test(output.expr, bound))
        found = {name: circuit.any_of(nodes) for name, nodes in ways.items()}
        if readout.mode != "token":
            return found
        predicted = WeightedSum.sum((1, WeightedSum(now={node: 1})) for node in found.values())
        is_single = circuit.equal(predicted, 1)
        return {name: circuit.all_of([node, is_single]) for name, node in found.items()}

    def test(self, expr: s.Expr, bound: Bindings) -> int:
        circuit = self._circuit
        self._spend(1)
        match expr:
            case s.Truth(value):
                return TRUE if value else FALSE
            case s.IsToken(symbol):
                return circuit.add("token", (), _token(symbol, bound))
            case s.Periodic(modulus, remainder):
                return circuit.add("phase", (), (modulus, remainder))
            case s.Ref(name, member):
                return self._tests.get((name, *(_token(x, bound) for x in member)), FALSE)
            case s.Order(op, left, right):
                first, second = (
                    self._readout.vocab.symbols[_token(x, bound)] for x in (left, right)
                )
                return self._compared(op, WeightedSum(first - second))
            case s.Compare(op, left, right):
                return self._compared(op, self._integer(left, bound) - self._integer(right, bound))
            case s.Not(body):
                return circuit.negation(self.test(body, bound))
            case s.Logic(op, operands):
                nodes = [self.test(x, bound) for x in operands]
                return circuit.all_of(nodes) if op == "and" else circuit.any_of(nodes)
            case s.Quantifier(body, op, index):
                nodes = [self.test(body, {**bound, **x}) for x in self._bindings(index)]
                return circuit.all_of(nodes) if op == "all" else circuit.any_of(nodes)
        raise TypeError(f"{expr} is not a Boolean")

    def _integer(self, expr: s.Expr, bound: Bindings) -> WeightedSum:
        circuit = self._circuit
        self._spend(1)
        match expr:
            case s.Number(value):
                return WeightedSum(value)
            case s.Ref(name, member):
                found = self._integers.get(
                    (name, *(_token(x, bound) for x in member)), WeightedSum()
                )
                self._spend((len(found.now) + len(found.before)) // 8)
                return found
            case s.Scale(body, factor):
                return WeightedSum.sum([(factor, self._integer(body, bound))])
            case s.Count(body, near, far):
                return self._count(self.test(body, bound), near, far)
            case s.Quantifier(body, "sum", index):
                members = self._bindings(index)
                return WeightedSum.sum((1, self._integer(body, {**bound, **x})) for x in members)
            case s.Conditional(test, then, otherwise):
                values = self._integer(then, bound), self._integer(otherwise, bound)
                return circuit.choice(self.test(test, bound), *values)
            case s.Arithmetic(op, left, right):
                first, second = self._integer(left, bound), self._integer(right, bound)
                if op in ("+", "-"):
                    return WeightedSum.sum([(1, first), (1 if op == "+" else -1, second)])
                is_first = self._compared(">=" if op == "max" else "<=", first - second)
                return circuit.choice(is_first, first, second)
        raise TypeError(f"{expr} is not an integer")

    def _count(self, body: int, near: int, far: int | None) -> WeightedSum:
        if body == FALSE:
            return WeightedSum()
        back = [body]
        for _ in range(near if far is None else far):
            back.append(self._circuit.previous(back[-1]))
        self._spend(len(back))
        if far is not None:
            return WeightedSum.sum((1, WeightedSum(now={x: 1})) for x in back[near:])
        left_out = ((-1, WeightedSum(now={x: 1})) for x in back[:near])
        return WeightedSum.sum([(1, WeightedSum(0, {body: 1}, {body: 1})), *left_out])

    def _compared(self, op: str, gap: WeightedSum) -> int:
        """Return the node for `gap op 0`."""
        circuit = self._circuit
        if op in ("==", "!="):
            node = circuit.equal(gap, 0)
        else:
            node = circuit.at_least(gap, 1 if op in (">", "<=") else 0)
        return node if op in ("==", ">", ">=") else circuit.negation(node)

    def _bindings(self, *indices: s.Index) -> Iterator[Bindings]:
        vocab = self._readout.vocab
        domains = [
            [x for x, is_ordinary in zip(vocab.tokens, vocab.sigma, strict=True) if is_ordinary]
            if index.in_sigma
            else vocab.tokens
            for index in indices
        ]
        self._spend(sum(map(len, domains)) // 8)
        for tokens in product(*domains):
            yield dict(zip((x.name for x in indices), tokens, strict=True))

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise InputError(
                f"with its families written out, the program has over {MAX_WORK:,} operations, "
                "which is the limit; use fewer tokens"
            )


def _token(symbol: s.Symbol, bound: Bindings) -> str:
    return bound[symbol.name] if symbol.is_index else symbol.name
