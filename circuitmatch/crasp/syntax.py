"""The syntax tree. Nodes are frozen, and compare equal wherever they were written."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

Place = tuple[int, int]
"""A line and a column."""


@dataclass(frozen=True)
class Symbol:
    """An index variable if `is_index`, else a literal token."""

    name: str
    is_index: bool = False
    at: Place = field(default=(0, 0), compare=False, repr=False)


@dataclass(frozen=True)
class Index:
    """A variable over the whole vocabulary, or over Sigma."""

    name: str
    in_sigma: bool = False


@dataclass(frozen=True)
class Expr:
    """A Boolean or an integer at every position."""

    @property
    def children(self) -> tuple["Expr", ...]:
        return ()

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return ()

    @cached_property
    def free(self) -> frozenset[str]:
        """The index variables that the value depends on."""
        own = frozenset(s.name for s in self.symbols if s.is_index)
        inner = own.union(*(child.free for child in self.children))
        return inner - {self.index.name} if isinstance(self, Quantifier) else inner

    @cached_property
    def steps(self) -> frozenset[str]:
        """The steps that are named in it."""
        return frozenset(node.name for node in self.walk() if isinstance(node, Ref))

    def walk(self) -> Iterator["Expr"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def has(self, kind: type["Expr"]) -> bool:
        return any(isinstance(node, kind) for node in self.walk())


@dataclass(frozen=True)
class Truth(Expr):
    value: bool


@dataclass(frozen=True)
class Number(Expr):
    value: int


@dataclass(frozen=True)
class IsToken(Expr):
    """`Q[a]`"""

    symbol: Symbol

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return (self.symbol,)


@dataclass(frozen=True)
class Periodic(Expr):
    """`i % modulus == remainder`"""

    modulus: int
    remainder: int


@dataclass(frozen=True)
class Ref(Expr):
    """An earlier step, or one member of an earlier family."""

    name: str
    member: tuple[Symbol, ...] = ()

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return self.member


@dataclass(frozen=True)
class Order(Expr):
    """Two symbols compared by their place in the vocabulary."""

    op: str
    left: Symbol
    right: Symbol

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return self.left, self.right


@dataclass(frozen=True)
class Unary(Expr):
    body: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return (self.body,)


@dataclass(frozen=True)
class Not(Unary):
    pass


@dataclass(frozen=True)
class Scale(Unary):
    factor: int


@dataclass(frozen=True)
class Count(Unary):
    """How many `j >= 1` with `i - far <= j <= i - near` satisfy the body. No `far`, no limit."""

    near: int = 0
    far: int | None = None


@dataclass(frozen=True)
class Quantifier(Unary):
    op: str
    """`any`, `all` or `sum`"""
    index: Index


@dataclass(frozen=True)
class Logic(Expr):
    op: str
    """`and` or `or`"""
    operands: tuple[Expr, ...]

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.operands


@dataclass(frozen=True)
class Binary(Expr):
    op: str
    left: Expr
    right: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.left, self.right


@dataclass(frozen=True)
class Compare(Binary):
    """`<=`, `<`, `>=`, `>`, `==` or `!=`"""


@dataclass(frozen=True)
class Arithmetic(Binary):
    """`+`, `-`, `min` or `max`"""


@dataclass(frozen=True)
class Conditional(Expr):
    test: Expr
    then: Expr
    otherwise: Expr

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.test, self.then, self.otherwise


@dataclass(frozen=True)
class Step:
    """One line `NAME[indices] := expr`. With indices it is a *family*, with a value a member."""

    name: str
    indices: tuple[Index, ...]
    expr: Expr
    is_boolean: bool
    line: int = field(default=0, compare=False, repr=False)


@dataclass(frozen=True)
class Output:
    """`predict token when expr`, for every value of `index` if there is one.

    With `VALUE` as the token it is `predict expr`: the class that an integer equals.
    """

    token: Symbol
    expr: Expr
    index: Index | None = None


VALUE = Symbol("", is_index=True)


@dataclass(frozen=True)
class Scoring:
    """`score mode where expr`"""

    mode: str
    where: Expr | None = None


OPPOSITE = {"<": ">=", ">=": "<", ">": "<=", "<=": ">", "==": "!=", "!=": "=="}


def negate(expr: Expr) -> Expr:
    """Return `not expr`, with the negation pushed as far inwards as it goes."""
    match expr:
        case Not(body):
            return body
        case Logic(op, operands):
            return Logic("or" if op == "and" else "and", tuple(map(negate, operands)))
        case Compare() | Order():
            return replace(expr, op=OPPOSITE[expr.op])
        case Quantifier(body, op, index):
            return Quantifier(negate(body), "any" if op == "all" else "all", index)
    return Not(expr)
