"""The claim that a program is a causal abstraction of a model (Geiger et al., 2021)."""

from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from circuitmatch.crasp import Program
from circuitmatch.crasp.rewrite import body_of
from circuitmatch.sites import Site, Sites

Steps = tuple[str, ...]
"""Steps that are set together, in the program's order."""
Context = tuple[str, ...]
"""What a source cell must share with its base cell."""

CONTEXTS: tuple[Context, ...] = ((), ("token",), ("position",), ("token", "position"))


@dataclass(frozen=True, eq=False)
class Subspace:
    """The projection `x @ read @ write`, of the sites' activations side by side.

    It may be oblique, since a trained head does not keep its variables orthogonal.
    """

    read: Float[Tensor, "map d rank"]
    write: Float[Tensor, "map rank d"]
    symbols: tuple[int, ...] = ()
    """Current tokens that have a map of their own. The last map serves all others."""

    def project(self, x: Float[Tensor, "n d"], symbols: Int[Tensor, "n"]) -> Float[Tensor, "n d"]:
        read, write = self.read.to(x), self.write.to(x)
        projected = x @ read[-1] @ write[-1]
        for k, symbol in enumerate(self.symbols):
            projected = torch.where(symbols[:, None] == symbol, x @ read[k] @ write[k], projected)
        return projected


@dataclass(frozen=True)
class Location:
    """Where a model holds a variable."""

    sites: Sites
    context: Context = ()
    """The sites give the variable only together with these."""
    subspace: Subspace | None = None

    @property
    def parts(self) -> Sites:
        return tuple(part for site in self.sites for part in site.parts)

    @property
    def depth(self) -> tuple[int, int]:
        return self.sites[-1].depth


@dataclass(frozen=True)
class Variable:
    """A step, or several that no intervention separates, at a location."""

    steps: Steps
    location: Location
    upstream: Sites = ()
    """Earlier sites that are claimed to take part in computing it, and do not hold it."""

    def overridden(self, program: Program) -> Steps:
        """Return what an intervention sets in the program. Keys and values hold a table's body."""
        body = body_of(program.step(self.steps[0]))
        return (body,) if body and all(x.kind == "kv" for x in self.location.sites) else self.steps

    def at(self, sites: Sites) -> "Variable":
        """Return the same steps in the same context, at the whole of these sites."""
        return replace(self, location=Location(sites, self.location.context))

    def in_whole_sites(self) -> "Variable":
        return self.at(self.location.sites)

    def given(self, context: Context) -> "Variable":
        return replace(self, location=replace(self.location, context=context))

    @property
    def heads(self) -> set[Site]:
        return {x.owner for x in self.location.sites if x.owner}


@dataclass(frozen=True)
class Hypothesis:
    """Variables in the program's order. No step is in two of them."""

    variables: tuple[Variable, ...]
    missed: Steps = ()
    """Steps that a search looked for in vain. A variable that has one is only the closest miss."""

    def of(self, step: str) -> Variable | None:
        return next((x for x in self.variables if step in x.steps), None)
