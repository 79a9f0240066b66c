"""The compiler's parts: dimensions of the residual stream, and the neurons and heads between."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float

EPSILON = 2.4e-7
"""The relative error allowed for one layer's single-precision arithmetic."""


@dataclass(eq=False)
class Dim:
    """One dimension. An embedding fills it, if `token` or `by_place` is set."""

    label: str
    bound: float = 1.0
    token: str | None = None
    by_place: Float[np.ndarray, "place"] | None = None


@dataclass(eq=False)
class Neuron:
    """The ReLU of a form over dimensions."""

    input: "Form"


@dataclass(frozen=True, eq=False)
class Form:
    """A value as a weighted sum. Booleans are 0 or 1, and counts are integers."""

    terms: dict[Dim | Neuron, float] = field(default_factory=dict)
    constant: float = 0.0
    low: float = 0.0
    high: float = 0.0
    at_start: float = 0.0
    """The value at a leading `<bos>`."""
    error: float = 0.0
    """An estimate of the largest rounding error."""

    @classmethod
    def of(cls, value: float) -> "Form":
        return cls({}, value, value, value, value)

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    @property
    def dims(self) -> list[Dim]:
        """Those that it reads, itself or through its neurons."""
        inner = ([x] if isinstance(x, Dim) else x.input.dims for x in self.terms)
        return [dim for dims in inner for dim in dims]

    @property
    def is_one_dim(self) -> bool:
        plain = all(isinstance(x, Dim) and weight == 1 for x, weight in self.terms.items())
        return plain and len(self.terms) == 1 and not self.constant

    def held_in(self, dim: Dim) -> "Form":
        return replace(self, terms={dim: 1.0}, constant=0.0)

    def within(self, low: float, high: float) -> "Form":
        """Return the same, with a range known to be tighter than that of its terms."""
        return Form.of(low) if low == high else replace(self, low=low, high=high)

    def relu(self) -> "Form":
        if self.high <= 0:
            return Form.of(0)
        low, start = max(self.low, 0), max(self.at_start, 0)
        return Form({Neuron(self): 1.0}, 0, low, self.high, start, self.error + EPSILON * self.size)

    def __add__(self, other: "Form | float") -> "Form":
        return total([self, other if isinstance(other, Form) else Form.of(other)])

    def __sub__(self, other: "Form | float") -> "Form":
        return self + other * -1

    def __mul__(self, factor: float) -> "Form":
        low, high = sorted((self.low * factor, self.high * factor))
        terms = {x: weight * factor for x, weight in self.terms.items() if factor}
        start, error = self.at_start * factor, self.error * abs(factor)
        return Form(terms, self.constant * factor, low, high, start, error)


def total(forms: Iterable[Form]) -> Form:
    terms: dict[Dim | Neuron, float] = {}
    sums = np.zeros(5)
    for form in forms:
        for x, weight in form.terms.items():
            terms[x] = terms.get(x, 0) + weight
        sums += form.constant, form.low, form.high, form.at_start, form.error
    terms = {x: weight for x, weight in terms.items() if weight}
    return Form(terms, *sums.tolist()) if terms else Form.of(float(sums[0]))


@dataclass(eq=False)
class Write:
    """An MLP adds a form over neurons to a dimension."""

    step: str
    dim: Dim
    form: Form
    is_result: bool
    """Whether the dimension is the step itself, not a value on the way to it."""


@dataclass(frozen=True, eq=False)
class PlacePattern:
    """Attention that depends on places alone: the scores are `queries · keys`."""

    queries: tuple[Form, ...]
    keys: tuple[Form, ...]


@dataclass(frozen=True)
class Channel:
    """A head averages `value`, and adds `gain` times that to `dim`."""

    value: Form
    dim: Dim
    gain: float


@dataclass(eq=False)
class Head:
    steps: tuple[str, ...]
    """None, for a decoy."""
    pattern: PlacePattern
    channels: list[Channel] = field(default_factory=list)


@dataclass
class Circuit:
    """Writes and heads, and the forms in which the steps' members and the logits can be read."""

    writes: list[Write] = field(default_factory=list)
    heads: list[Head] = field(default_factory=list)
    values: dict[str, dict[tuple[str, ...], Form]] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """Steps that only rename the dimensions of another."""
    logits: list[Form] = field(default_factory=list)
