"""A user's own `nn.Module`, mapped by what it computes into a model that TransformerLens runs."""

from circuitmatch.models.modules.building import build
from circuitmatch.models.modules.mapping import from_module
from circuitmatch.models.modules.running import private_copy

__all__ = ["build", "from_module", "private_copy"]
