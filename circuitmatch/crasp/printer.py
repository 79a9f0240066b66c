"""From syntax back to text that parses to the same syntax."""

from circuitmatch.crasp import syntax as s
from circuitmatch.data.vocab import quote

# How tightly each form binds.
_OPEN, _OR, _AND, _NOT, _COMPARE, _SUM, _PRODUCT, _ATOM = range(8)


def format_step(step: s.Step) -> str:
    bound = frozenset(index.name for index in step.indices)
    head = f"[{', '.join(index.name for index in step.indices)}]" if step.indices else ""
    in_sigma = ", ".join(index.name for index in step.indices if index.in_sigma)
    ranges = f" for {in_sigma} in Sigma" if in_sigma else ""
    return f"{step.name}{head} := {_Printer(bound).text(step.expr)}{ranges}"


def format_output(output: s.Output) -> str:
    if output.token == s.VALUE:
        return f"predict {_Printer().text(output.expr)}"
    printer = _Printer(frozenset([output.index.name] if output.index else []))
    ranges = f" for {_binder(output.index)}" if output.index else ""
    return f"predict {printer.symbol(output.token)} when {printer.text(output.expr)}{ranges}"


def format_expr(expr: s.Expr, position: str = "i", indices: frozenset[str] = frozenset()) -> str:
    """A token is put in quotes if it has the name of a free index, or of one of `indices`."""
    return _Printer(expr.free | indices, position).text(expr)


def format_scoring(scoring: s.Scoring) -> str:
    where = f" where {_Printer().text(scoring.where)}" if scoring.where else ""
    return f"score {scoring.mode}{where}"


def _binder(index: s.Index) -> str:
    return f"{index.name} in Sigma" if index.in_sigma else index.name


def _window(count: s.Count) -> str:
    def back(distance: int) -> str:
        return f"i - {distance}" if distance else "i"

    if count.near == count.far:
        return f"j = {back(count.near)}"
    upper = "j < i" if count.near == 1 else f"j <= {back(count.near)}"
    return upper if count.far is None else f"{upper}, j >= {back(count.far)}"


class _Printer:
    def __init__(self, bound: frozenset[str] = frozenset(), position: str = "i") -> None:
        self.bound, self.position = bound, position

    def symbol(self, symbol: s.Symbol, force: bool = False) -> str:
        if symbol.is_index:
            return symbol.name
        text = quote(symbol.name)
        return f'"{text}"' if text == symbol.name and (force or text in self.bound) else text

    def text(self, expr: s.Expr, level: int = _OPEN) -> str:
        text, own = self._form(expr)
        return text if own >= level else f"({text})"

    def _form(self, expr: s.Expr) -> tuple[str, int]:
        match expr:
            case s.Truth(value):
                return str(value).lower(), _ATOM
            case s.Number(value):
                return str(value), _ATOM
            case s.IsToken(symbol):
                return f"Q[{self.symbol(symbol)}]", _ATOM
            case s.Ref(name, member):
                return name + (f"[{', '.join(map(self.symbol, member))}]" if member else ""), _ATOM
            case s.Periodic(modulus, remainder):
                return f"{self.position} % {modulus} == {remainder}", _COMPARE
            case s.Order(op, a, b):
                return f"{self.symbol(a, True)} {op} {self.symbol(b, True)}", _COMPARE
            case s.Not(body):
                return f"not {self.text(body, _NOT)}", _NOT
            case s.Logic(op, operands):
                level = _AND if op == "and" else _OR
                return f" {op} ".join(self.text(x, level + 1) for x in operands), level
            case s.Compare(op, left, right):
                # An and/or after a bare count would join its body.
                second = self.text(right, _ATOM if right.has(s.Count) else _SUM)
                return f"{self.text(left, _SUM)} {op} {second}", _COMPARE
            case s.Arithmetic("+" | "-" as op, left, right):
                return f"{self.text(left, _SUM)} {op} {self.text(right, _PRODUCT)}", _SUM
            case s.Arithmetic(op, left, right):
                return f"{op}({self.text(left)}, {self.text(right)})", _ATOM
            case s.Scale(body, factor):
                return f"{factor} * {self.text(body, _ATOM)}", _PRODUCT
            case s.Conditional(test, then, otherwise):
                branches = f"{self.text(then, _OR)} : {self.text(otherwise)}"
                return f"{self.text(test, _OR)} ? {branches}", _OPEN
            case s.Count(body):
                return f"#[{_window(expr)}] {_Printer(self.bound, 'j').text(body, _ATOM)}", _PRODUCT
            case s.Quantifier(body, op, index):
                inner = _Printer(self.bound | {index.name}, self.position)
                return f"{op} {_binder(index)}: {inner.text(body)}", _OPEN
        raise TypeError(f"not an expression: {expr!r}")
