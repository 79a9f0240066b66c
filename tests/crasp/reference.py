"""The language's definition as plain loops, and a generator of random programs."""

import operator
from functools import cache

from circuitmatch.crasp import syntax as s

OPS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "+": operator.add,
    "-": operator.sub,
    "min": min,
    "max": max,
    "and": all,
    "or": any,
    "any": any,
    "all": all,
    "sum": sum,
}


def interpret(program, tokens, overrides=None):
    """Returns value(step name, place, member). An override is such a function too."""
    vocab = program.vocab.tokens
    first = 0 if tokens[0] == "<bos>" else 1

    def domain(index):
        return [t for t in vocab if not (index.in_sigma and t.startswith("<"))]

    @cache
    def value(name, t, member):
        step = program.step(name)
        if any(m not in domain(x) for m, x in zip(member, step.indices, strict=True)):
            return 0
        if overrides and name in overrides:
            return overrides[name](name, t, member)
        return ev(step.expr, t, {x.name: m for x, m in zip(step.indices, member, strict=True)})

    def ev(e, t, env):
        def token(symbol):
            return env[symbol.name] if symbol.is_index else symbol.name

        match e:
            case s.Truth(v) | s.Number(v):
                return v
            case s.IsToken(symbol):
                return tokens[t] == token(symbol)
            case s.Periodic(modulus, remainder):
                return (t + first) % modulus == remainder
            case s.Ref(name, member):
                return value(name, t, tuple(map(token, member)))
            case s.Order(op, a, b):
                return OPS[op](vocab.index(token(a)), vocab.index(token(b)))
            case s.Not(body):
                return not ev(body, t, env)
            case s.Logic(op, operands):
                return OPS[op](ev(x, t, env) for x in operands)
            case s.Binary(op, a, b):
                return OPS[op](ev(a, t, env), ev(b, t, env))
            case s.Scale(body, factor):
                return factor * ev(body, t, env)
            case s.Conditional(test, a, b):
                return ev(a if ev(test, t, env) else b, t, env)
            case s.Count(body, near, far):
                return sum(
                    bool(ev(body, j, env))
                    for j in range(t + 1)
                    if j + first >= 1 and t - j >= near and (far is None or t - j <= far)
                )
            case s.Quantifier(body, op, index):
                return OPS[op](ev(body, t, env | {index.name: x}) for x in domain(index))
        raise TypeError(e)

    return value


def random_steps(rng, letters, count=5):
    """Well-typed steps that use every operation. Index names clash with tokens on purpose."""
    steps = []

    def symbol(bound):
        if bound and rng.random() < 0.8:
            return s.Symbol(rng.choice(bound), True)
        return s.Symbol(rng.choice(letters))

    def expr(boolean, bound, depth):
        def sub(kind, scope=bound):
            return expr(kind, scope, depth - 1)

        earlier = [x for x in steps if x.is_boolean == boolean]
        comparison = rng.choice(["<", "<=", ">", ">=", "==", "!="])
        roll = rng.random()
        if depth == 0 or roll < 0.15:
            if earlier and rng.random() < 0.6:
                step = rng.choice(earlier)
                return s.Ref(step.name, tuple(symbol(bound) for _ in step.indices))
            if not boolean:
                return s.Number(rng.randint(-1, 2))
            if bound and rng.random() < 0.15:
                return s.Order(comparison, s.Symbol(rng.choice(bound), True), symbol(bound))
            other = rng.choice([s.Truth(roll < 0.5), s.Periodic(3, rng.randrange(3))])
            return s.IsToken(symbol(bound)) if rng.random() < 0.8 else other
        if roll < 0.3:
            index = s.Index(rng.choice("asu"), rng.random() < 0.5)
            op = rng.choice(["any", "all"]) if boolean else "sum"
            return s.Quantifier(sub(boolean, [*bound, index.name]), op, index)
        if boolean:
            if roll < 0.6:
                return s.Compare(comparison, sub(False), sub(False))
            if roll < 0.7:
                return s.Not(sub(True))
            return s.Logic(rng.choice(["and", "or"]), (sub(True), sub(True)))
        if roll < 0.7:
            near = rng.randrange(3)
            return s.Count(sub(True), near, rng.choice([None, None, near, near + 2, near + 5]))
        if roll < 0.8:
            return s.Conditional(sub(True), sub(False), sub(False))
        if roll < 0.85:
            return s.Scale(sub(False), rng.randint(-2, 3))
        return s.Arithmetic(rng.choice(["+", "-", "min", "max"]), sub(False), sub(False))

    for n in range(count):
        names = ["a", "y"][: rng.choice([0, 0, 1, 1, 2])]
        indices = tuple(s.Index(name, rng.random() < 0.4) for name in names)
        boolean = rng.random() < 0.5
        steps.append(s.Step(f"S{n}", indices, expr(boolean, names, 3), boolean))
    return tuple(steps)
