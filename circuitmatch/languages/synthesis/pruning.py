"""Shortening a sketch, by edits after which its ranges still show it to be right."""

from collections.abc import Iterator, Sequence

from circuitmatch.languages.synthesis.covers import Stock
from circuitmatch.languages.synthesis.ranges import CountRanges, Known
from circuitmatch.languages.synthesis.sketch import Check, Cover, Measure, Sketch, WeightedSum

_MAX_WORK = 1_500_000
"""Cases that are worked out again. The sketch is right whenever the pruning stops."""


def pruned(stock: Stock, sketch: Sketch, goals: Sequence[Known]) -> Sketch:
    replay, price = _Replay(CountRanges(stock.machine), goals), stock.sketch_price(sketch)
    assert replay.is_right(sketch)
    has_changed = True
    while has_changed:
        has_changed = False
        for edited in _edits(sketch):
            if replay.work > _MAX_WORK:
                break
            if replay.is_right(edited) and stock.sketch_price(edited.trimmed()) < price:
                sketch = edited.trimmed()
                price, has_changed = stock.sketch_price(sketch), True
                break
    # People write DEPTH == 0, where DEPTH <= 0 says the same.
    for k, output in enumerate(sketch.outputs):
        for check in dict.fromkeys(x for term in output.terms for x in term):
            if exact := _as_test_of_zero(check, output.is_negated):
                terms = (
                    tuple(exact if x == check else x for x in y) for y in sketch.outputs[k].terms
                )
                edited = _with_output(sketch, k, output._replace(terms=tuple(terms)))
                sketch = edited if replay.is_right(edited) else sketch
    return sketch


class _Replay:
    def __init__(self, ranges: CountRanges, goals: Sequence[Known]) -> None:
        self._ranges, self._goals, self.work = ranges, goals, 0
        self._defined: list[tuple[int, WeightedSum]] = []

    def is_right(self, sketch: Sketch) -> bool:
        sums, has_changed = list(sketch.sums.items()), False
        for k, entry in enumerate(sums):
            has_changed = has_changed or self._defined[k : k + 1] != [entry]
            if has_changed:
                self._ranges.define(*entry)
                self.work += self._ranges.size + 50
        self._defined = sums
        self.work += 10 * len(self._goals)
        outputs = zip(sketch.outputs, self._goals, strict=True)
        return all(self._ranges.cover(cover) == goal for cover, goal in outputs)


def _edits(sketch: Sketch) -> Iterator[Sketch]:
    measures = sorted((x for x in sketch.measures() if x.is_sum), key=lambda x: x[::-1])
    for old in reversed(measures):
        others = [x for x in measures if x != old and x.number <= old.number]
        for new in dict.fromkeys([Measure("now", old.number), *others]):
            if new != old:
                yield _with_measure(sketch, old, new)
    for k, output in enumerate(sketch.outputs):
        for cover in _shorter(output):
            yield _with_output(sketch, k, cover)
    for number, total in reversed(sketch.sums.items()):
        for k, (weight, body) in enumerate(total):
            for cover in _shorter(body):
                edited = (*total[:k], (weight, cover), *total[k + 1 :])
                yield Sketch(sketch.sums | {number: edited}, sketch.outputs)


def _shorter(cover: Cover) -> Iterator[Cover]:
    """Yield it without a term, without a check throughout, and without a check in one term."""
    terms = cover.terms
    for k in range(len(terms)):
        yield cover._replace(terms=(*terms[:k], *terms[k + 1 :]))
    for check in dict.fromkeys(x for term in terms for x in term):
        having = [term for term in terms if check in term]
        for chosen in [having, *([x] for x in having)] if len(having) > 1 else [having]:
            edited = (tuple(x for x in y if x != check) if y in chosen else y for y in terms)
            yield cover._replace(terms=tuple(dict.fromkeys(edited)))


def _as_test_of_zero(check: Check, is_negated: bool) -> Check | None:
    written = check.opposite() if is_negated else check
    if written.value != 0 or written.op not in ("<=", ">="):
        return None
    return Check(check.measure, "!=" if is_negated else "==", 0)


def _with_output(sketch: Sketch, k: int, cover: Cover) -> Sketch:
    return Sketch(sketch.sums, (*sketch.outputs[:k], cover, *sketch.outputs[k + 1 :]))


def _with_measure(sketch: Sketch, old: Measure, new: Measure) -> Sketch:
    def swap(check: Check) -> Check:
        return check._replace(measure=new) if check.measure == old else check

    def edited(cover: Cover) -> Cover:
        terms = (tuple(dict.fromkeys(map(swap, term))) for term in cover.terms)
        return cover._replace(terms=tuple(dict.fromkeys(terms)))

    sums = {k: tuple((x, edited(body)) for x, body in total) for k, total in sketch.sums.items()}
    return Sketch(sums, tuple(map(edited, sketch.outputs)))
