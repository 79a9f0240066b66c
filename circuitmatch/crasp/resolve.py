"""From a parse tree to typed syntax: binds names, checks types, refuses what is not C-RASP."""

import re
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from lark import Token, Tree

from circuitmatch.crasp import syntax as s
from circuitmatch.data.vocab import SINGLE_QUOTED, unquote
from circuitmatch.errors import InputError, ProgramError, suggest

MAX_NUMBER = 10**9
MAX_INDICES = 8
MAX_OPERANDS = 100
_RESERVED = {
    "i",
    "j",
    "if",
    "else",
    "Sigma",
    "and",
    "or",
    "not",
    "true",
    "false",
    "any",
    "all",
    "sum",
}
_RESERVED |= {"min", "max", "for", "in", "when", "where"}
_MIRROR = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "==": "==", "!=": "!="}

# Lark types children loosely; the grammar fixes each rule's shape.
Node = Any


@dataclass(frozen=True)
class _Scope:
    indices: frozenset[str] = frozenset()
    position: str = "i"
    """`j` inside the body of a count."""

    def bind(self, indices: list[s.Index]) -> "_Scope":
        return replace(self, indices=self.indices | {index.name for index in indices})


class Resolver:
    """Takes statements in order and keeps the steps seen so far."""

    def __init__(self) -> None:
        self.steps: dict[str, s.Step] = {}
        self.predicates: dict[str, s.Expr] = {}
        """Names that stand for a test, and are not steps."""
        self._line = 0

    def add_step(self, tree: Node, line: int) -> None:
        self._line = line
        token, members, argument, body, ranges = tree.children
        bound = self._binders(ranges.children[1:] if ranges else [])
        name, heads = _plain(token), members.children if members else []
        base, subscript = _split(token)
        if bound and not members and subscript:
            name, heads = base, _subscripts(token, subscript, len(bound))
        if name in self.steps:
            raise self._error(token, f"the step {name} is defined twice")
        if name in _RESERVED or (name == "Q" and heads):
            raise self._error(token, f"{name} has a meaning in the language; rename the step")
        self._check_argument(argument, _Scope())
        indices = self._indices([(head, None) for head in heads])
        for index in bound:
            if index.name not in heads:
                raise self._error(ranges, f"{index.name} is not an index of {name}")
            indices[heads.index(index.name)] = index
        expr = self._expr(body, _Scope().bind(indices))
        self.steps[str(name)] = s.Step(
            str(name), tuple(indices), expr, self._is_boolean(expr), line
        )

    def output(self, tree: Node, line: int) -> s.Output:
        self._line = line
        if tree.data == "value":
            if self._is_boolean(value := self._expr(tree.children[0], _Scope())):
                raise self._error(tree, "write predict TOKEN when EXPR, or predict COUNT")
            return s.Output(s.VALUE, value)
        token, body, ranges = tree.children
        indices = self._binders(ranges.children[1:] if ranges else [])
        if any(index.name != token for index in indices):
            raise self._error(ranges, f"a predict line can only range over its token, {token}")
        scope = _Scope().bind(indices)
        when = self._boolean(body, scope)
        return s.Output(self._symbol(token, scope), when, indices[0] if indices else None)

    def scoring(self, tree: Node, line: int) -> s.Scoring:
        self._line = line
        mode, where = tree.children
        if mode not in ("token", "set", "label"):
            raise self._error(mode, f"a score is token, set or label, not {mode}")
        return s.Scoring(str(mode), self._boolean(where, _Scope()) if where else None)

    def _error(self, node: Node, cause: str) -> ProgramError:
        column = node.column if isinstance(node, Token) else getattr(node.meta, "column", 1)
        return ProgramError(cause, self._line, column or 1)

    def _is_boolean(self, expr: s.Expr) -> bool:
        if isinstance(expr, s.Ref):
            return self.steps[expr.name].is_boolean
        if isinstance(expr, s.Quantifier):
            return expr.op != "sum"
        return not isinstance(expr, s.Number | s.Count | s.Scale | s.Arithmetic | s.Conditional)

    def _boolean(self, node: Node, scope: _Scope) -> s.Expr:
        expr = self._expr(node, scope)
        if not self._is_boolean(expr):
            what = expr.name if isinstance(expr, s.Ref) else "this"
            hint = "compare it, as in C >= 1"
            if scope.position == "j":
                hint = "the body of # runs over not/and/or and stops at a comparison, so add ( )"
            raise self._error(node, f"{what} is a count, but a Boolean is needed; {hint}")
        return expr

    def _integer(self, node: Node, scope: _Scope) -> s.Expr:
        expr = self._expr(node, scope)
        if self._is_boolean(expr):
            what = expr.name if isinstance(expr, s.Ref) else "this"
            raise self._error(node, f"{what} is a Boolean, but a count is needed; use P ? 1 : 0")
        return expr

    def _expr(self, node: Node, scope: _Scope) -> s.Expr:
        parts = node.children
        match node.data:
            case "name":
                return self._name(node, scope)
            case "number":
                return s.Number(self._number(node))
            case "truth":
                return s.Truth(parts[0] == "true")
            case "period":
                modulus, remainder = (self._digits(x, node) for x in re.findall(r"\d+", parts[0]))
                return self._position_test(modulus, remainder, "!" not in parts[0], node)
            case "negated":
                return s.Not(self._boolean(parts[0], scope))
            case "conjunction" | "body_and":
                return s.Logic("and", tuple(self._boolean(p, scope) for p in parts))
            case "disjunction" | "body":
                return s.Logic("or", tuple(self._boolean(p, scope) for p in parts))
            case "comparison":
                return self._comparison(node, scope)
            case "total":
                left, right = self._integer(parts[0], scope), self._integer(parts[2], scope)
                return s.Arithmetic(str(parts[1]), left, right)
            case "product":
                return self._product(node, scope)
            case "minus":
                body = self._integer(parts[1], scope)
                return s.Number(-body.value) if isinstance(body, s.Number) else s.Scale(body, -1)
            case "extreme":
                if len(parts) > MAX_OPERANDS:
                    raise self._error(
                        node, f"{parts[0]} takes under {MAX_OPERANDS} counts; split it"
                    )
                operands = [self._integer(p, scope) for p in parts[1:]]
                return reduce(lambda a, b: s.Arithmetic(str(parts[0]), a, b), operands)
            case "conditional":
                test = self._boolean(parts[0], scope)
                return s.Conditional(test, *(self._integer(p, scope) for p in parts[1:]))
            case "choice":
                then, otherwise = (self._integer(p, scope) for p in parts[::2])
                return s.Conditional(self._boolean(parts[1], scope), then, otherwise)
            case "count":
                near, far = self._window(parts[0])
                return s.Count(self._boolean(parts[1], replace(scope, position="j")), near, far)
            case "quantified":
                indices = self._binders(parts[1:-1])
                if len(scope.indices) + len(indices) > MAX_INDICES:
                    raise self._error(node, f"at most {MAX_INDICES} indices can be bound at once")
                typed = self._integer if parts[0] == "sum" else self._boolean
                expr = typed(parts[-1], scope.bind(indices))
                for index in reversed(indices):
                    expr = s.Quantifier(expr, str(parts[0]), index)
                return expr
        raise self._error(node, f"{parts[0]} is a token, not a value; test it with Q[{parts[0]}]")

    def _number(self, node: Node) -> int:
        return self._digits(node.children[0], node)

    def _digits(self, digits: str, node: Node) -> int:
        if len(digits) > 18 or int(digits) > MAX_NUMBER:
            raise self._error(node, f"a number may be at most {MAX_NUMBER:,}")
        return int(digits)

    def _name(self, node: Node, scope: _Scope) -> s.Expr:
        token, members, argument = node.children
        self._check_argument(argument, scope)
        member = tuple(self._symbol(m, scope) for m in members.children) if members else ()
        name = _plain(token)
        if name in self.predicates and name not in self.steps and not member:
            return self.predicates[name]
        if name not in self.steps and not member:
            base, subscript = (
                ("Q", _split(token, first=True)[1]) if name[:2] == "Q_" else _split(token)
            )
            size = 1 if base == "Q" else len(self.steps[base].indices) if base in self.steps else 0
            if size and subscript:
                name = base
                member = tuple(self._symbol(x, scope) for x in _subscripts(token, subscript, size))
        if name == "Q" and (member or name not in self.steps):
            if len(member) != 1:
                raise self._error(node, "Q takes one token, as in Q_a or Q[<sep>]")
            return s.IsToken(member[0])
        if name in ("i", "j"):
            raise self._error(
                node,
                f"the position {name} is not a value: test it as {name} % 2 == 0, "
                "or count it with #[j <= i] true",
            )
        if name in scope.indices and not member:
            raise self._error(node, f"{name} is a token, not a value; test it with Q[{name}]")
        if name not in self.steps:
            cause = f"there is no step {name} above this line{suggest(name, self.steps)}"
            raise self._error(node, cause)
        wanted = len(self.steps[name].indices)
        if len(member) != wanted:
            noun = "index" if wanted == 1 else "indices"
            raise self._error(node, f"{name} takes {wanted} {noun}, not {len(member)}")
        return s.Ref(str(name), member)

    def _check_argument(self, argument: Node, scope: _Scope) -> None:
        if argument is None or argument.children[0] == scope.position:
            return
        given = argument.children[0]
        if scope.position == "j" and given == "i":
            raise self._error(
                argument,
                "the body of # is read at j alone in C-RASP, so it cannot use (i); the body runs "
                "over not/and/or, so put ( ) around the count if it should end earlier",
            )
        raise self._error(argument, f"the position here is {scope.position}, not {given}")

    def _place(self, token: Token) -> s.Place:
        return self._line, token.column or 1

    def _symbol(self, token: Token, scope: _Scope) -> s.Symbol:
        if re.fullmatch(SINGLE_QUOTED, token):
            cause = f'a token is bare or in double quotes; if {token} is one, write "{token}"'
            raise self._error(token, cause)
        if token.type != "QUOTED":
            return s.Symbol(str(token), token in scope.indices, self._place(token))
        try:
            return s.Symbol(unquote(token), False, self._place(token))
        except InputError as error:
            raise self._error(token, str(error)) from None

    def _binders(self, binders: list[Node]) -> list[s.Index]:
        """Read indices. In `a, b in Sigma`, the set covers every name since the set before."""
        pairs, domain = [], None
        for binder in reversed(binders):
            name, given = binder.children
            domain = given or domain
            pairs.append((name, domain))
        return self._indices(pairs[::-1])

    def _indices(self, pairs: list[tuple[Token, Token | None]]) -> list[s.Index]:
        if len(pairs) > MAX_INDICES:
            raise self._error(pairs[0][0], f"at most {MAX_INDICES} indices can be bound at once")
        indices: list[s.Index] = []
        for name, domain in pairs:
            if not name.isidentifier() or name in _RESERVED:
                raise self._error(name, f"{name} cannot name an index; use a name such as a or s")
            if any(name == index.name for index in indices):
                raise self._error(name, f"the index {name} is given twice")
            if domain not in (None, "Sigma"):
                raise self._error(domain, f"an index can range over Sigma, not over {domain}")
            indices.append(s.Index(str(name), domain is not None))
        return indices

    def _product(self, node: Node, scope: _Scope) -> s.Expr:
        first, op, second = node.children
        if op == "%":
            raise self._error(
                op,
                "C-RASP has no remainder of a count (it would decide parity); only the position "
                "can be tested, as in i % 2 == 0, or j % 2 == 0 in the body of a count",
            )
        if op == "/":
            raise self._error(op, "C-RASP has no division; multiply the other side instead")
        left, right = self._integer(first, scope), self._integer(second, scope)
        if isinstance(left, s.Number):
            return s.Scale(right, left.value)
        if isinstance(right, s.Number):
            return s.Scale(left, right.value)
        raise self._error(op, "C-RASP has no product of two counts; one side must be a number")

    def _comparison(self, node: Node, scope: _Scope) -> s.Expr:
        left, sign, right = node.children
        op = "==" if sign == "=" else str(sign)
        if left.data == "comparison":
            raise self._error(sign, "only counts and tokens compare; join comparisons with and")
        for side, other in ((left, right), (right, left)):
            if side.data == "product" and side.children[1] == "%":
                if _word(side.children[0]) in ("i", "j"):
                    return self._periodic(side, op, other, scope)
                return self._product(side, scope)
        if _word(left) in scope.indices or _word(right) in scope.indices:
            for side in (left, right):
                is_step = _word(side) in self.steps and _word(side) not in scope.indices
                if is_step or not (_word(side) or side.data in ("number", "literal")):
                    raise self._error(side, "an index can only be compared with an index or token")
            return s.Order(op, *(self._symbol(x.children[0], scope) for x in (left, right)))
        return s.Compare(op, self._integer(left, scope), self._integer(right, scope))

    def _periodic(self, side: Node, op: str, other: Node, scope: _Scope) -> s.Expr:
        position, _, divisor = side.children
        if _word(position) != scope.position:
            raise self._error(side, f"the position here is {scope.position}, not {_word(position)}")
        if divisor.data != "number" or other.data != "number" or op not in ("==", "!="):
            raise self._error(side, "a position is tested with numbers and == or !=: i % 3 == 1")
        return self._position_test(self._number(divisor), self._number(other), op == "==", other)

    def _position_test(self, modulus: int, remainder: int, equal: bool, node: Node) -> s.Expr:
        if remainder >= modulus:
            raise self._error(node, f"dividing by {modulus} never leaves {remainder}")
        test = s.Periodic(modulus, remainder)
        return test if equal else s.Not(test)

    def _window(self, window: Node) -> tuple[int, int | None]:
        """Return the least and greatest distance `i - j` that the conditions allow."""
        nears, fars = [], []
        for condition in window.children:
            if condition.data != "comparison" or condition.children[1] == "!=":
                raise self._not_a_range(condition)
            left, sign, right = condition.children
            op = "==" if sign == "=" else str(sign)
            i, j, rest = (a - b for a, b in zip(*map(self._linear, (left, right)), strict=True))
            if (i, j) not in ((1, -1), (-1, 1)):
                raise self._not_a_range(condition)
            op, bound = (op, -rest) if i == 1 else (_MIRROR[op], rest)
            if op in (">", ">=", "=="):
                nears.append(bound + (op == ">"))
            if op in ("<", "<=", "=="):
                fars.append(bound - (op == "<"))
        if not nears or max(nears) < 0:
            raise self._error(window, "this count looks ahead; C-RASP only counts j <= i")
        if fars and min(fars) < max(nears):
            raise self._error(window, "no position j meets all of these conditions")
        return max(nears), min(fars, default=None)

    def _linear(self, node: Node) -> tuple[int, ...]:
        """Return the coefficients of i, j and 1."""
        if node.data == "number":
            return 0, 0, self._number(node)
        if _word(node) in ("i", "j"):
            return (1, 0, 0) if _word(node) == "i" else (0, 1, 0)
        if node.data != "total":
            raise self._not_a_range(node)
        left, op, right = node.children
        pairs = zip(self._linear(left), self._linear(right), strict=True)
        return tuple(a + b if op == "+" else a - b for a, b in pairs)

    def _not_a_range(self, node: Node) -> ProgramError:
        return self._error(
            node,
            "the range of a count relates j to i at a fixed distance, as in j <= i or "
            "j = i - 2; other tests go in its body",
        )


def _word(node: Tree[Token]) -> str | None:
    """Return the name, if the node is a name and nothing more."""
    bare = node.data == "name" and node.children[1:] == [None, None]
    return str(node.children[0]) if bare else None


def _plain(name: str) -> str:
    """Drop the braces of a subscript, since `C_{1}` and `C_1` are one name."""
    return re.sub(r"_\{(\w+)\}$", r"_\1", name)


def _split(name: str, first: bool = False) -> tuple[str, str]:
    """Return a name and its subscript: what is in braces, or else follows the last or first `_`."""
    plain = r"(\w+?)_(\w+)" if first else r"(\w+)_(\w+)"
    found = re.fullmatch(r"(\w+)_\{(.*)\}", name) or re.fullmatch(plain, name)
    return (found[1], found[2].strip()) if found else (name, "")


def _subscripts(token: Token, subscript: str, size: int) -> list[Token]:
    """Several are separated by commas or spaces, or are one character each."""
    parts = [subscript] if size == 1 else re.findall(r"[^\s,]+", subscript)
    if len(parts) == 1 < size:
        parts = re.findall(r"<[^<>]+>|.", subscript)
    return [token.update("BARE", part) for part in parts]
