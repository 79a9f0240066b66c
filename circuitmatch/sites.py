"""Places in a transformer that can be read or patched."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from circuitmatch.errors import InputError

READS = ("q", "k", "v", "kv")
EVERY_HEAD = -1
"""As a site's head, it stands for those of the layer side by side. Only edits take such a site."""

# The order in which a block computes its parts.
_STAGE = {"pos": 0, "embed": 0, "q": 1, "k": 1, "v": 1, "kv": 1}
_STAGE |= {"head": 2, "mid": 3, "mlp": 4, "post": 5}
_NAME = re.compile(r"L(\d+)(?:H(\d+)(?:\.(q|k|v|kv))?|(MLP)|\.(mid|post))")


@dataclass(frozen=True)
class Site:
    """`L0H1`, `L0H1.q` (`.k`, `.v`, `.kv`), `L0MLP`, `L0.mid`, `L0.post`, `embed`, `embed.pos`."""

    kind: str
    layer: int = 0
    head: int = 0

    @classmethod
    def parse(cls, name: "str | Site") -> "Site":
        """Read a name such as `L0H1`."""
        if isinstance(name, Site):
            return name
        if name in ("embed", "embed.pos"):
            return cls(name.rpartition(".")[2])
        found = _NAME.fullmatch(name)
        if not found:
            raise InputError(
                f"{name} is not a site; write one like L0H1, L0H1.kv, L0MLP, L0.mid, L0.post "
                "or embed"
            )
        layer, head, read, mlp, stream = found.groups()
        return cls(read or stream or ("mlp" if mlp else "head"), int(layer), int(head or 0))

    def __str__(self) -> str:
        if self.kind in ("embed", "pos"):
            return "embed" if self.kind == "embed" else "embed.pos"
        if self.kind in ("mid", "post"):
            return f"L{self.layer}.{self.kind}"
        if self.kind == "mlp":
            return f"L{self.layer}MLP"
        return f"L{self.layer}H{self.head}" + ("" if self.kind == "head" else f".{self.kind}")

    def __lt__(self, other: "Site") -> bool:
        return (self.depth, self.head, self.kind) < (other.depth, other.head, other.kind)

    @property
    def depth(self) -> tuple[int, int]:
        """Sites of smaller depth are computed earlier."""
        return self.layer, _STAGE[self.kind]

    @property
    def is_read(self) -> bool:
        """Whether this is what a head reads, not what a component writes."""
        return self.kind in READS

    @property
    def owner(self) -> "Site | None":
        """The head that this site belongs to."""
        return replace(self, kind="head") if self.is_read or self.kind == "head" else None

    @property
    def whole_layer(self) -> "Site":
        """The tensor that it lies in: for a head's, that of every head of its layer."""
        return replace(self, head=EVERY_HEAD) if self.owner else self

    @property
    def parts(self) -> tuple["Site", ...]:
        """The tensors that make up the site, in the order in which they are joined."""
        both = (replace(self, kind="k"), replace(self, kind="v"))
        return both if self.kind == "kv" else (self,)


Sites = tuple[Site, ...]
"""A set of sites that are patched together, sorted so that equal sets are equal keys."""


def site_set(sites: Iterable[Site]) -> Sites:
    return tuple(sorted(set(sites)))


def names(sites: Iterable[Site]) -> list[str]:
    return [str(site) for site in sites]


def joined(names: Sequence[str], most: int = 3, by: str = " + ") -> str:
    """Join the first few names, and say how many more there are, if that is several."""
    if len(names) <= most + 1:
        return by.join(names)
    return by.join([*names[:most], f"{len(names) - most} more"])


def counted(sites: Sequence[str], most: int = 2) -> str:
    """Name a few sites, and of more say how many there are of each kind, and in which layers."""
    if len(sites) <= most:
        return " + ".join(sites)
    parsed = [Site.parse(x) for x in sites]
    heads, mlps = {x.owner for x in parsed if x.owner}, [x for x in parsed if x.kind == "mlp"]
    kinds = [str(x) for x in parsed if not x.owner and x not in mlps]
    for size, noun in ((len(heads), "head"), (len(mlps), "MLP")):
        if size:
            kinds.append(f"{size} {noun}{'s' if size > 1 else ''}")
    low, high = min(x.layer for x in parsed), max(x.layer for x in parsed)
    return f"{', '.join(kinds)} in L{low}" + (f"–L{high}" if high > low else "")


def by_layer(sites: Sequence[str]) -> list[str]:
    """Name every site, in a line for each layer, as `L0: H0 H2 MLP`."""
    layers: dict[str, list[str]] = {}
    for name in sites:
        layer, rest = re.findall(r"^(L\d+)?\.?(.*)", name)[0]
        layers.setdefault(layer, []).append(rest)
    lines = []
    for layer, own in layers.items():
        lines.append(f"{layer}: {' '.join(own)}" if layer else " ".join(own))
    return lines
