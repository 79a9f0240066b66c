"""From syntax to a circuit. Families are expanded, with one dimension a member."""

import math
from dataclasses import replace
from itertools import product

from circuitmatch.compiler.attention import Counter, Places
from circuitmatch.compiler.circuit import (
    EPSILON,
    Channel,
    Circuit,
    Dim,
    Form,
    Head,
    Neuron,
    PlacePattern,
    Write,
    total,
)
from circuitmatch.compiler.layout import Disguise
from circuitmatch.compiler.need import needed_tokens
from circuitmatch.compiler.scaling import Averaged, Weighted
from circuitmatch.crasp import Program
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.evaluator import OPS
from circuitmatch.data.vocab import BOS
from circuitmatch.errors import ProgramError

Binding = dict[str, str]

_TOLERANCE = 0.2
"""A threshold is flat for a quarter on each side of every integer."""
_CLEAN = 3e-6
"""A Boolean with more error than this is rounded before it is counted or multiplied."""
_LOGIT = 8.0


def lower(
    program: Program, outputs: tuple[s.Output, ...], context: int, disguise: Disguise
) -> Circuit:
    """Turn a program into a circuit.

    With no outputs, the logits are the last step and its negative.
    """
    lowering = _Lowering(program, context, disguise)
    for step in program.steps:
        lowering.add_step(step, _sole_input(program, outputs, step))
    lowering.add_logits(outputs)
    return lowering.circuit


def expanded_size(program: Program) -> int:
    """Return about how many dimensions the families need, without expanding any."""
    assert program.vocab
    sizes = {True: int(program.vocab.sigma.sum()), False: len(program.vocab)}

    def inside(expr: s.Expr, scope: dict[str, int]) -> int:
        if isinstance(expr, s.Quantifier):
            scope = scope | {expr.index.name: sizes[expr.index.in_sigma]}
        stored = (x for x in expr.children if not isinstance(x, s.Ref | s.IsToken | s.Order))
        return sum(math.prod(scope[name] for name in x.free) + inside(x, scope) for x in stored)

    size = 0
    for step in program.steps:
        scope = {index.name: sizes[index.in_sigma] for index in step.indices}
        size += math.prod(scope.values()) + inside(step.expr, scope)
    for output in program.outputs:
        scope = {output.index.name: sizes[output.index.in_sigma]} if output.index else {}
        size += inside(output.expr, scope)
    return size


def _sole_input(program: Program, outputs: tuple[s.Output, ...], step: s.Step) -> str | None:
    """Return the one step that this reads, if nothing else reads it.

    They may then share dimensions.
    """
    others = [x.expr for x in program.steps if x is not step] + [x.expr for x in outputs]
    if len(step.expr.steps) != 1 or any(step.expr.steps & x.steps for x in others):
        return None
    return next(iter(step.expr.steps))


class _Lowering:
    def __init__(self, program: Program, context: int, disguise: Disguise) -> None:
        assert program.vocab
        self.circuit, self._program, self._vocab = Circuit(), program, program.vocab
        self._places, self._has_bos = Places(context), BOS in program.vocab
        self._tokens = {
            token: Form({Dim(f"Q[{token}]", token=token): 1.0}, 0, 0, 1, token == BOS)
            for token in self._vocab.tokens
        }
        self._scale: Averaged | Weighted | None = None
        if disguise.averaged:
            self._scale = Averaged(self._places)
        elif disguise.weighted:
            self._scale = Weighted(self._places, list(self._tokens.values()))
        self._needed = needed_tokens(program) if disguise.where_needed else None
        self._resting: dict[tuple[Counter, tuple[str, ...]], Counter] = {}
        self._begin("")

    def add_step(self, step: s.Step, sole_input: str | None) -> None:
        self._begin(step.name)
        names = [index.name for index in step.indices]
        members = list(product(*map(self._domain, step.indices)))
        forms = [self._form(step.expr, dict(zip(names, x, strict=True))) for x in members]
        counted = {c.dim for head in self._heads.values() for c in head.channels}
        earlier = self.circuit.values.get(sole_input or "", {}).values()
        lent = {dim for form in earlier for dim in form.dims}

        def are_dims(among: set[Dim]) -> bool:
            return all(not x.terms or (x.is_one_dim and x.dims[0] in among) for x in forms)

        labels = [step.name + (f"[{', '.join(x)}]" if x else "") for x in members]
        if are_dims(counted):
            for form, label in zip(forms, labels, strict=True):
                for dim in form.dims:
                    dim.label = label
        elif sole_input and are_dims(lent):
            self.circuit.aliases[step.name] = sole_input
        else:
            forms = [self._store(x, label) for x, label in zip(forms, labels, strict=True)]
        self.circuit.values[step.name] = dict(zip(members, forms, strict=True))

    def add_logits(self, outputs: tuple[s.Output, ...]) -> None:
        self._begin("predict")
        if not outputs:
            last = self._program.steps[-1]
            value = total(self.circuit.values[last.name].values())
            value = (value - 0.5) * _LOGIT if last.is_boolean else value
            self.circuit.logits = [value * -1, value]
            return
        names = self._program.classes or self._vocab
        firing: list[list[Form]] = [[] for _ in range(max(names.ids) + 1)]
        for output in outputs:
            tokens = self._domain(output.index) if output.index else [output.token.name]
            for token in filter(names.__contains__, tokens):
                binding = {output.index.name: token} if output.index else {}
                form = self._settled(self._form(output.expr, binding))
                firing[names.ids[names.symbols[token]]].append(form)
        self.circuit.logits = [(self._settled(self._any(x)) - 0.5) * _LOGIT for x in firing]

    def _begin(self, name: str) -> None:
        """Start a step. Steps share no work, so that each site belongs to one."""
        self._step = name
        self._forms: dict[tuple[s.Expr, tuple[str, ...]], Form] = {}
        self._stored: dict[Form, Form] = {}
        self._rounded: dict[Form, Form] = {}
        self._heads: dict[tuple[s.Count, PlacePattern], Head] = {}

    def _domain(self, index: s.Index) -> list[str]:
        pairs = zip(self._vocab.tokens, self._vocab.sigma, strict=True)
        return [token for token, in_sigma in pairs if in_sigma or not index.in_sigma]

    def _form(self, expr: s.Expr, binding: Binding) -> Form:
        key = expr, tuple(binding[name] for name in sorted(expr.free))
        if key not in self._forms:
            self._forms[key] = self._lower(expr, binding)
        return self._forms[key]

    def _lower(self, expr: s.Expr, binding: Binding) -> Form:
        tokens = tuple(binding[x.name] if x.is_index else x.name for x in expr.symbols)

        def read(child: s.Expr, **more: str) -> Form:
            return self._settled(self._form(child, binding | more))

        match expr:
            case s.Truth(value) | s.Number(value):
                return Form.of(value)
            case s.IsToken():
                return self._tokens[tokens[0]]
            case s.Order(op):
                return Form.of(OPS[op](*(self._vocab.symbols[token] for token in tokens)))
            case s.Periodic(modulus, remainder):
                holds = (self._places.place + (not self._has_bos)) % modulus == remainder
                return self._places.feature(f"i % {modulus} == {remainder}", holds)
            case s.Ref(name):
                return self.circuit.values[name].get(tokens, Form.of(0))
            case s.Not(body):
                return _not(self._form(body, binding))
            case s.Scale(body, factor):
                return self._form(body, binding) * factor
            case s.Arithmetic("+" | "-" as op, left, right):
                return OPS[op](self._form(left, binding), self._form(right, binding))
            case s.Arithmetic(op, left, right):
                a, b = read(left), read(right)
                pick, excess = (min if op == "min" else max), (a - b).relu()
                extreme = a - excess if op == "min" else b + excess
                return extreme.within(pick(a.low, b.low), pick(a.high, b.high))
            case s.Compare(op, left, right):
                return self._compare(op, read(left) - read(right))
            case s.Logic(op, operands):
                return self._join(op == "and", [read(x) for x in operands])
            case s.Quantifier(body, op, index):
                parts = [read(body, **{index.name: token}) for token in self._domain(index)]
                return total(parts) if op == "sum" else self._join(op == "all", parts)
            case s.Conditional(test, then, otherwise):
                return _choose(self._round(read(test)), read(then), read(otherwise))
            case s.Count(body):
                return self._count(expr, self._round(read(body)))
        raise TypeError(f"not an expression: {expr!r}")

    def _join(self, every: bool, parts: list[Form]) -> Form:
        return _not(self._any([_not(x) for x in parts])) if every else self._any(parts)

    def _any(self, parts: list[Form]) -> Form:
        return self._at_least_zero(total(parts) - 1)

    def _compare(self, op: str, gap: Form) -> Form:
        if op in ("<", "<=", "!="):
            return _not(self._compare({"<": ">=", "<=": ">", "!=": "=="}[op], gap))
        if op == "==":
            equal = self._at_least_zero(gap) - self._at_least_zero(gap - 1)
            return equal.within(0, 1) if equal.terms else equal
        return self._at_least_zero(gap - (op == ">"))

    def _at_least_zero(self, x: Form) -> Form:
        if x.low >= 0 or x.high < 0:
            return Form.of(x.low >= 0)
        if (x.low, x.high) == (-1, 0):
            return x + 1
        if all(dim.token is not None for dim in x.dims):
            # A function of the token alone is a sum of token tests.
            rest = x.constant >= 0
            flips = {d.token: (x.constant + x.terms[d] >= 0) - rest for d in x.dims if d.token}
            table = total(self._tokens[token] * flip for token, flip in flips.items()) + rest
            return table.within(0, 1) if table.terms else table
        if x.error + EPSILON * x.size > _TOLERANCE:
            raise ProgramError(
                f"{self._step} compares numbers up to {x.size:,.0f}, too large to be exact in "
                "single precision; use smaller constants or a shorter context",
                name=self._program.name,
            )
        return _step(x)

    def _round(self, boolean: Form) -> Form:
        if boolean.error > _CLEAN and boolean not in self._rounded:
            self._rounded[boolean] = self._settled(_step(boolean - 1))
        return self._rounded.get(boolean, boolean)

    def _count(self, count: s.Count, body: Form) -> Form:
        places, near, far = self._places, count.near, count.far
        size = len(places.place)
        if body.high == 0 or near >= size:
            return Form.of(0)
        windows = [(near, far, 1)]
        if far is None or far >= size - 1:
            windows = [(0, None, 1)]
            if near > 0:
                windows.append((0, near - 1, -1))
        most = size if windows[0][1] is None or far is None else far - near + 1
        dim, error = Dim(f"{self._step}: a count", most), most * body.error

        def attend(pattern: PlacePattern, value: Form, gain: float, dim: Dim = dim) -> None:
            if (count, pattern) not in self._heads:
                self._heads[count, pattern] = Head((self._step,), pattern)
                self.circuit.heads.append(self._heads[count, pattern])
            self._heads[count, pattern].channels.append(Channel(value, dim, gain))

        # With no <bos>, the first place is a token that counts, and needs a head of its own.
        first = places.first * body.at_start
        if not self._has_bos:
            first = self._settled(self._join(True, [body, places.first]))
            in_range = (places.place >= near) & (places.place <= (size if far is None else far))
            attend(places.to_first(in_range), first, 1)
            if near:
                # At the first place, that head has nowhere else to look.
                attend(places.to_first(places.place < 0), first, -1)
        value, parts = body - first, {} if self._has_bos else {dim: Form({dim: 1.0})}
        for low, high, sign in windows:
            if self._scale and high is None:
                counter, into = self._scale.counter(value), Dim(f"{dim.label}, scaled", size)
                parts[into] = self._scale.undo(Form({into: 1.0}, 0, 0, size))
            else:
                counter, into = places.counter(low, high), dim
                parts[into] = Form({into: 1.0})
            attend(self._where_needed(counter, count).pattern, value, sign * counter.gain, into)
            error += counter.error
        return Form(total(parts.values()).terms, 0, 0, most, 0, error)

    def _where_needed(self, counter: Counter, count: s.Count) -> Counter:
        """Make a counter rest where it is not needed.

        Heads that rest at the same tokens keep one pattern, so that they can be merged.
        """
        if self._needed is None:
            return counter
        needed = self._needed.get((self._step, count), set())
        # A leading <bos> has only itself to attend to.
        idle = tuple(x for x in self._tokens if x not in needed and x != BOS)
        resting = counter.resting(total(self._tokens[x] for x in idle)) if idle else counter
        return self._resting.setdefault((counter, idle), resting)

    def _settled(self, form: Form) -> Form:
        """Return the form over dimensions alone, which is what a later layer can read."""
        if any(isinstance(x, Neuron) for x in form.terms) and form not in self._stored:
            self._stored[form] = self._store(form, None)
        return self._stored.get(form, form)

    def _store(self, form: Form, label: str | None) -> Form:
        if not form.terms:
            return form
        neurons = {x: w for x, w in form.terms.items() if isinstance(x, Neuron)}
        linear = Form({x: w for x, w in form.terms.items() if x not in neurons}, form.constant)
        if linear.terms or linear.constant:
            neurons |= {Neuron(linear): 1.0, Neuron(linear * -1): -1.0}
        dim = Dim(label or f"{self._step}: a part", form.size)
        self.circuit.writes.append(Write(self._step, dim, Form(dict(neurons.items())), bool(label)))
        return replace(form.held_in(dim), error=form.error + EPSILON * form.size)


def _not(boolean: Form) -> Form:
    return boolean * -1 + 1


def _step(x: Form) -> Form:
    """Return 1 for integers from 0 up, and 0 below. It is flat around each, so errors stop here."""
    ramp = (x * 2 + 1.5).relu() - (x * 2 + 0.5).relu()
    return replace(ramp, low=0, high=1, error=2 * EPSILON * (x.size + 1))


def _choose(test: Form, then: Form, otherwise: Form) -> Form:
    gap = then - otherwise
    if not test.terms:
        return then if test.constant else otherwise
    if not gap.terms:
        chosen = otherwise + test * gap.constant
    else:
        closed = _not(test) * (gap.size + 1)
        chosen = otherwise + (gap - closed).relu() - (gap * -1 - closed).relu()
    return chosen.within(min(then.low, otherwise.low), max(then.high, otherwise.high))
