"""Analysing checkpoints one after another, on the same inputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from circuitmatch.alignment.analysis import Analysis, StepTests
from circuitmatch.alignment.claims import Claim
from circuitmatch.crasp import Program
from circuitmatch.data.inputs import Sequences
from circuitmatch.errors import ModelError
from circuitmatch.experiment.binding import Binding, bind
from circuitmatch.experiment.hypothesis import Hypothesis
from circuitmatch.experiment.longer import like_the_others, read_longer
from circuitmatch.experiment.settings import Settings
from circuitmatch.experiment.splits import Splits, split_inputs
from circuitmatch.models import Model
from circuitmatch.progress import Progress, silent
from circuitmatch.tasks import Task

Tests = TypeVar("Tests", bound=StepTests)

_SIZES = {"n_layers": "layers", "n_heads": "heads", "d_model": "dimensions", "d_vocab": "tokens"}
_SIZES |= {"d_vocab_out": "logits"}


@dataclass
class Follower:
    """Give it the latest checkpoint first, since a mechanism is found most easily when it is whole.

    That one fixes the inputs, and each later search starts from the one before it.
    """

    program: Program
    task: str | Task | None
    inputs: Sequences | None
    longer: Sequences | None
    settings: Settings
    claim: Claim | None = None
    given_longer: Binding | None = field(default=None, init=False)
    """The user's longer inputs, once they have been read."""
    _splits: Splits | None = field(default=None, init=False)
    _latest: Model | None = field(default=None, init=False)
    _neighbour: Hypothesis | None = field(default=None, init=False)
    """What the next search starts from."""

    def analyse(self, model: Model, progress: Progress = silent) -> Analysis:
        analysis = Analysis(self._splits_for(model), progress, self.claim, self._neighbour)
        self._neighbour = analysis.hypothesis
        return analysis

    def test_steps(self, model: Model) -> StepTests:
        """Leave out the tests of the whole hypothesis, and so the verdict on the program."""
        tests = StepTests(self._splits_for(model), silent, self.claim, self._neighbour)
        self._neighbour = tests.hypothesis
        return tests

    def second_looks(
        self, found: Sequence[Hypothesis], test: Callable[[int], Tests]
    ) -> Iterator[tuple[int, Tests]]:
        """Seek each step that seems lost where it was before, since it may only have been missed.

        `found` is in the order of training, and `test` analyses a checkpoint by its place in that.
        Yield those in which this finds more, with their new tests.
        """
        earlier = None
        for number, own in enumerate(found):
            if earlier is not None and not {*own.missed} <= {*earlier.missed}:
                self._neighbour = earlier
                tests = test(number)
                if {*tests.hypothesis.missed} < {*own.missed}:
                    own = tests.hypothesis
                    yield number, tests
            earlier = own

    def _splits_for(self, model: Model) -> Splits:
        if self._splits is None or self._latest is None:
            longer = read_longer(model, self.program, self.task, self.longer, self.settings)
            bound = bind(model, self.program, self.task, self.inputs, self.settings)
            self._splits, self._latest = split_inputs(bound, self.settings), model
            self.given_longer = like_the_others(longer, self._splits)
            return self._splits
        _check_alike(model, self._latest)
        return self._splits.for_model(model)


def _check_alike(model: Model, latest: Model) -> None:
    differences = [
        f"{getattr(model.cfg, size)} {words}, and not {getattr(latest.cfg, size)}"
        for size, words in _SIZES.items()
        if getattr(model.cfg, size) != getattr(latest.cfg, size)
    ]
    if model.vocab and latest.vocab and model.vocab.tokens != latest.vocab.tokens:
        differences.append("other tokens")
    if differences:
        raise ModelError(
            f"{model.name} cannot be a checkpoint of the same run as {latest.name}: it has "
            f"{differences[0]}. To compare different models, use analyze or sweep"
        )
