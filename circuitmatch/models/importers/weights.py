"""A state dict that is read a tensor at a time, so that none is missed or left over."""

from collections.abc import Mapping

from torch import Tensor

from circuitmatch.errors import ModelError
from circuitmatch.models.checks import check_floats, stored_bytes


class Reader:
    def __init__(self, weights: Mapping[str, Tensor], name: str) -> None:
        self._left, self.name, self._stored = dict(weights), name, stored_bytes(weights)
        self.check_room(sum(x.numel() for x in weights.values()))

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def take(self, key: str, *shape: int) -> Tensor:
        """Return a weight, which must have this shape. -1 allows any size."""
        if key not in self._left:
            raise ModelError(f"{self.name} lacks the weight {key}, which its config needs")
        weight = self._left.pop(key)
        sizes = zip(shape, weight.shape, strict=False)
        if weight.ndim != len(shape) or any(wanted not in (-1, n) for wanted, n in sizes):
            raise ModelError(
                f"the weights in {self.name} do not fit its config: {key} has the shape "
                f"{list(weight.shape)}, and the config's sizes make it {list(shape)}"
            )
        return weight.float()

    def optional(self, key: str, *shape: int) -> Tensor | None:
        return self.take(key, *shape) if key in self else None

    def check_room(self, floats: int) -> None:
        """Refuse to make tables that are out of all proportion to the file."""
        check_floats(floats, self._stored, self.name)

    def finish(self, ignored: tuple[str, ...] = ()) -> None:
        if unused := sorted(key for key in self._left if not key.endswith(ignored)):
            raise ModelError(f"{self.name} has weights that its config does not use: {unused[:4]}")
