"""Giving each step of a program its sites, and sizing a model that has them all."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from circuitmatch.crasp import Program, structure
from circuitmatch.crasp import syntax as s
from circuitmatch.crasp.readout import Readout
from circuitmatch.crasp.rewrite import own_count, separate_counts
from circuitmatch.data.vocab import BOS
from circuitmatch.errors import InputError, ProgramError
from circuitmatch.sites import Site, names, site_set
from circuitmatch.training.guided import lifting
from circuitmatch.training.guided.clauses import with_clauses

Window = tuple[int, int | None]
"""The nearest and the farthest distance that a head attends to."""

PREFIX: Window = 0, None
CODE_WIDTH = 48
"""The dimensions that the members of a larger family, or the tokens, share."""
_FREE_WIDTH = 10
_EMBED = Site("embed")


@dataclass(frozen=True)
class GuidedChannel:
    """The dimensions of a head's or an MLP's output that hold a step."""

    step: s.Step
    site: Site
    dims: range


@dataclass
class GuidedHead:
    """It attends to a window, or else to the positions that a table counts."""

    site: Site
    window: Window | None
    table: str | None = None
    limit: int = 0
    """If its one count is only compared with constants, the greatest. It then attends to what it
    counts: a softmax ignores the other positions far more exactly than a value of 0 would."""
    channels: list[GuidedChannel] = field(default_factory=list)

    @property
    def width(self) -> int:
        return sum(len(x.dims) for x in self.channels)

    @property
    def averages(self) -> bool:
        """If so, the dimension after its channels says how many positions it averages."""
        return self.window is not None and self.window[0] != self.window[1] and not self.limit

    @property
    def reads_positions(self) -> bool:
        return self.window not in (None, PREFIX)


class Layout:
    """Each step goes to the first head or MLP that comes after its inputs.

    Counts over one range in one layer share a head, and the other steps share that layer's MLP.
    A sum stays at the sites of its terms, if nothing else reads those.
    """

    def __init__(self, written: Program, context: int, mode: str | None = None) -> None:
        assert written.vocab
        self._context = context
        self.written, self.program = written, lifting.lifted(with_clauses(separate_counts(written)))
        self.readout = Readout.of(self.program, default_mode=mode)
        self._tables = lifting.looked_up(self.program)
        self._live = structure.reaching_output(self.program, self.readout)
        outputs = [x.expr for x in self.readout.outputs]
        self._exprs = [*(self.program.step(x).expr for x in self._live), *outputs]
        self._place_all({})
        self._place_all(self._joint_layers())
        if self.heads and BOS not in written.vocab:
            raise ProgramError(
                f"a head needs {BOS} to attend to when it has nothing to count, so training "
                "towards a program needs that token; add it to the vocab line",
                name=written.name,
            )
        rest = [x for x in outputs if not lifting.is_readable(self.program, x)]
        self.output = self._after("mlp", *rest) if rest else None
        """The MLP that works out the predict lines, if they need one."""

    @cached_property
    def periods(self) -> list[s.Periodic]:
        exprs = (y for x in self._exprs for y in x.walk())
        return [*dict.fromkeys(x for x in exprs if isinstance(x, s.Periodic))]

    @property
    def period(self) -> int:
        """Position offsets that are multiples of this leave every test of `i` as it is."""
        return math.lcm(*(x.modulus for x in self.periods))

    @property
    def position_width(self) -> int:
        """Room for a sine and a cosine of about four frequencies for every three bits."""
        waves = max(round(4 / 3 * math.log2(self._context)), 6)
        return (2 * waves + 1) * any(x.reads_positions for x in self.heads)

    @cached_property
    def late_counters(self) -> list[GuidedHead]:
        """The heads that average the prefix after the first layer, among counts that grow."""
        return [x for x in self.heads if x.window == PREFIX and x.averages and x.site.layer]

    @cached_property
    def detectors(self) -> list[GuidedHead]:
        """The heads that only say whether a step of an MLP has ever held."""
        found = []
        for head in (x for x in self.heads if x.limit):
            step = head.channels[0].step
            reads_mlp = any(x.kind == "mlp" for y in step.expr.steps for x in self.sites[y])
            if reads_mlp and lifting.is_tested_for_any(step.name, self._exprs):
                found.append(head)
        return found

    @cached_property
    def signs(self) -> set[str]:
        """The steps that only detectors count. One may go past 1 where it holds, and below 0."""
        counted = [(x in self.detectors, y.step.expr.steps) for x in self.heads for y in x.channels]
        loose = set().union(*(steps for is_detected, steps in counted if is_detected))
        return loose.difference(*(steps for is_detected, steps in counted if not is_detected))

    @property
    def start_width(self) -> int:
        """Room for a mark of `<bos>`, which is all that the keys of those heads read."""
        return 2 * bool(self.late_counters)

    @property
    def fixed_width(self) -> int:
        """The end of the stream, which no layer writes: that mark, tests of `i`, a constant, and
        the position."""
        return self.start_width + 2 * len(self.periods) + 2 + self.position_width

    @property
    def truth(self) -> dict[str, list[str]]:
        """For each step as it was written, the sites of it and of its parts."""
        return {
            step.name: names(
                site_set(
                    site
                    for name, sites in self.sites.items()
                    if name.partition(".")[0] == step.name
                    for site in sites
                )
            )
            for step in self.written.steps
        }

    def shape(
        self, layers: int | None, heads: int | None, d_model: int | None, spare: int = 0
    ) -> tuple[int, int, int]:
        """Return the sizes that are given, if they suffice, and the least for the others."""
        assert self.program.vocab
        sites = [*(x.site for x in self.channels), self.output or _EMBED]
        layers = _at_least("layers", layers, 1 + max(x.layer for x in sites))
        used = 1 + max(x.head for x in sites)
        heads = _at_least("heads", heads or used + spare, used)
        stream = self.fixed_width + sum(len(x.dims) for x in self.channels)
        head = max((x.width + x.averages for x in self.heads), default=1)
        least = max(stream + 2, heads * head)
        roomy = max(
            stream + min(len(self.program.vocab), CODE_WIDTH) + _FREE_WIDTH,
            heads * max(head, self.position_width - 1),
            32,
        )
        roomy = heads * math.ceil(roomy / heads / 2) * 2
        return layers, heads, _at_least("d_model", d_model or roomy, least)

    def _place_all(self, first_layers: Mapping[str, int]) -> None:
        self.heads: list[GuidedHead] = []
        self.channels: list[GuidedChannel] = []
        self.sites: dict[str, tuple[Site, ...]] = {}
        for step in map(self.program.step, self._live):
            self.sites[step.name] = self._place(step, first_layers.get(step.name, 0))

    def _joint_layers(self) -> dict[str, int]:
        """Return, for growing counts that one step alone reads, the layer of the last of them.

        Their difference is small beside them, and is learnt well only if one head has them all.
        """
        heads = (x for x in self.heads if x.window == PREFIX and x.averages)
        layers = {x.step.name: head.site.layer for head in heads for x in head.channels}
        found: dict[str, int] = {}
        for expr in self._exprs:
            own = [x for x in layers if [y for y in self._exprs if x in y.steps] == [expr]]
            found |= dict.fromkeys(own, max((layers[x] for x in own), default=0))
        return found

    def _place(self, step: s.Step, first_layer: int) -> tuple[Site, ...]:
        program, count = self.program, own_count(step)
        inputs = site_set(y for x in step.expr.steps for y in self.sites[x] if y != _EMBED)
        if structure.restates_token(program, step.name):
            return (_EMBED,)
        if step.name in self._tables:
            return (self._head(step.expr, None, step.name).site,) if count else inputs
        if lifting.is_lookup(step.expr, self._tables):
            own = [x for x in self.heads if x.table and inputs == (x.site,)]
            if not own:
                raise ProgramError(
                    f"{step.name.partition('.')[0]} reads a table of over {lifting.MOST_MEMBERS} "
                    "members that no one head can look up; use a smaller vocabulary",
                    name=program.name,
                )
            return self._held(step, own[0])
        if count:
            window = count.near, count.far
            limit = self._limit(step.name) if window == PREFIX else 0
            return self._held(step, self._head(count, window, None, limit, first_layer))
        if part := lifting.whole_prefix(step):
            # Whatever reads it takes off the current position, which is in the stream already.
            return self.sites[part]
        if inputs and lifting.is_linear(program, step.expr) and self._is_sole_reader(step):
            return inputs
        start = sum(len(x.dims) for x in self.channels if x.site.kind == "mlp")
        self.channels.append(
            GuidedChannel(step, self._after("mlp", step.expr), self._dims(step, start))
        )
        return (self.channels[-1].site,)

    def _limit(self, name: str) -> int:
        for step in map(self.program.step, self._live):
            if lifting.whole_prefix(step) == name:
                most = lifting.limit(step.name, self._exprs)
                return most + 1 if most else 0
        return lifting.limit(name, self._exprs)

    def _is_sole_reader(self, step: s.Step) -> bool:
        others = (self.program.step(x).expr.steps for x in self._live if x != step.name)
        return all(step.expr.steps.isdisjoint(x) for x in (*others, self.readout.steps))

    def _after(self, kind: str, *exprs: s.Expr) -> Site:
        """Return the first site of this kind that can read all the expressions."""
        last = max((z for x in exprs for y in x.steps for z in self.sites[y]), default=_EMBED)
        same = Site(kind, last.layer)
        return same if same.depth > last.depth else Site(kind, last.layer + 1)

    def _head(
        self,
        expr: s.Expr,
        window: Window | None,
        table: str | None,
        limit: int = 0,
        first_layer: int = 0,
    ) -> GuidedHead:
        layer = max(self._after("head", expr).layer, first_layer)
        beside = [x for x in self.heads if x.site.layer == layer]
        for head in (x for x in beside if (x.window, x.table) == (window, table)):
            if not (limit or head.limit):
                return head
        self.heads.append(GuidedHead(Site("head", layer, len(beside)), window, table, limit))
        return self.heads[-1]

    def _held(self, step: s.Step, head: GuidedHead) -> tuple[Site, ...]:
        self.channels.append(GuidedChannel(step, head.site, self._dims(step, head.width)))
        head.channels.append(self.channels[-1])
        return (head.site,)

    def _dims(self, step: s.Step, start: int) -> range:
        size = lifting.members(self.program, step)
        return range(start, start + (size if size <= lifting.MOST_MEMBERS else CODE_WIDTH))


def _at_least(name: str, given: int | None, least: int) -> int:
    if given is not None and given < least:
        raise InputError(
            f"the program's steps need {name} of at least {least}, not {given}; leave it out, and "
            "the model is sized to fit"
        )
    return given or least
