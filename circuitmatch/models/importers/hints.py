"""What the user says about a model, where its file does not."""

from dataclasses import dataclass
from pathlib import Path

from circuitmatch.errors import ModelError
from circuitmatch.models.importers.options import ACTIVATION, HEADS, Config
from circuitmatch.models.importers.stored import config_file


@dataclass(frozen=True)
class Hints:
    n_heads: int | None = None
    activation: str | None = None
    config: str | Path | Config | None = None

    def sources(self) -> dict[str, Config]:
        """Return each hint as a config, under the flag that gave it."""
        if self.n_heads is not None and self.n_heads < 1:
            raise ModelError(f"--n-heads must be at least 1, not {self.n_heads}")
        given = (
            self.config if isinstance(self.config, dict | None) else config_file(Path(self.config))
        )
        return {
            "--n-heads": {HEADS[0]: self.n_heads},
            "--activation": {ACTIVATION[0]: self.activation},
            "--config": given or {},
        }
