"""The settings of a training run."""

from dataclasses import asdict, dataclass

from circuitmatch.arguments import MAX_SEED, check_fields
from circuitmatch.errors import InputError
from circuitmatch.tasks import Task
from circuitmatch.tasks.task import Defaults

FITS = 0.99
"""A run has learnt the training lengths if this share of their sequences is right."""
POSITIONS = ("ape", "nope", "rope", "alibi")
OPTIMIZERS = ("adamw", "soap")
_MAY_BE_ZERO = ("dropout", "seed", "penalty", "warmup", "curriculum")
_MOST = {
    "layers": 256,
    "batch_size": 65_536,
    "eval_size": 100_000,
    "max_length": 10_000,
    "bins": 100,
    "lr": 1_000,
    "penalty": 10**9,
    "seed": MAX_SEED,
}
_MOST_WEIGHTS = 1_000_000_000


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of Huang et al. (arXiv 2410.02140). One left as None is the task's own."""

    layers: int | None = None
    heads: int | None = None
    d_model: int | None = None
    max_length: int | None = None
    """Train on lengths up to this."""
    steps: int = 30_000
    lr: float | None = None
    batch_size: int = 64
    dropout: float | None = None
    eval_every: int = 3_000
    """Training ends at the first evaluation with every sequence right."""
    eval_size: int = 2_000
    seed: int = 0
    positions: str = "ape"
    """`ape`: learned, with random offsets. `nope`: none. Or `rope`, or `alibi`."""
    penalty: float = 0.0
    """The weight of the penalty on attention from position to position."""
    warmup: int = 0
    bins: int = 3
    """The context covers this many times `max_length`, and accuracy is measured in each part."""
    curriculum: int = 0
    """Steps over which the longest length that is drawn rises to `max_length`."""
    optimizer: str | None = None
    """`adamw`, the default on labels; or `soap`, which leaves plateaus in far fewer steps."""

    def __post_init__(self) -> None:
        check_fields(self)

    def resolved(self, task: Task) -> "Recipe":
        """Return the recipe with the task's own settings filled in, and all of them checked."""
        return self.filled(task.defaults, task.train_lengths[1])

    def filled(self, defaults: Defaults, max_length: int) -> "Recipe":
        """Return the recipe filled in and checked, for inputs that are not a task's."""
        given = {name: value for name, value in asdict(self).items() if value is not None}
        full = {**asdict(defaults), "max_length": max_length, **given}
        if self.positions not in POSITIONS:
            raise InputError(
                f"positions are ape (learned), nope (none), rope or alibi, not {self.positions}"
            )
        if self.penalty and self.positions in ("rope", "alibi"):
            raise InputError(
                f"the penalty is on position embeddings, and {self.positions} has none"
            )
        if self.optimizer not in (None, *OPTIMIZERS):
            raise InputError(f"the optimizer is adamw or soap, not {self.optimizer}")
        for name, value in full.items():
            if name not in ("positions", "optimizer") and not (
                value >= 0 if name in _MAY_BE_ZERO else value > 0
            ):
                least = "at least" if name in _MAY_BE_ZERO else "above"
                raise InputError(f"{name} must be {least} 0, not {value}")
        for name, most in _MOST.items():
            if full[name] > most:
                raise InputError(f"{name} must be at most {most:,}, not {full[name]:,}")
        if (weights := 12 * full["layers"] * full["d_model"] ** 2) > _MOST_WEIGHTS:
            raise InputError(
                f"layers and d_model give {weights:,} weights, and the limit is {_MOST_WEIGHTS:,}"
            )
        if full["d_model"] % full["heads"]:
            raise InputError(
                f"a width of {full['d_model']} does not divide into {full['heads']} heads"
            )
        if self.positions == "rope" and full["d_model"] < 2 * full["heads"]:
            raise InputError("rope turns a head's dimensions in pairs, so each needs at least 2")
        if full["dropout"] >= 1:
            raise InputError(f"dropout must be below 1, not {full['dropout']}")
        return Recipe(**full)

    def length_bins(self, task: Task) -> list[tuple[int, int]]:
        """Return the training lengths, and then those beyond them that the task has."""
        first, *rest = self.spans()
        return [first, *filter(task.lengths_in, ((x, min(y, task.max_length)) for x, y in rest))]

    def spans(self) -> list[tuple[int, int]]:
        """Return the `bins` ranges of lengths."""
        assert self.max_length
        return [(k * self.max_length + 1, (k + 1) * self.max_length) for k in range(self.bins)]


GUIDED = Recipe(steps=1_000, lr=1e-2, batch_size=16, dropout=0.0, warmup=50, eval_size=500)
"""The settings with which a model is trained towards a program, unless others are given."""
