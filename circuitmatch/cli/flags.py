"""The flags that every command has which analyses a model."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import circuitmatch as cm
from circuitmatch.cli.shared import Column, Device, InputsPath, KeepEmpty, Seed, import_engine
from circuitmatch.data.files import MODEL_SUFFIXES, check_size, check_writable
from circuitmatch.data.inputs import MAX_BYTES
from circuitmatch.data.outputs import check_apart
from circuitmatch.errors import InputError
from circuitmatch.progress import Progress

if TYPE_CHECKING:
    from circuitmatch.models import Model
    from circuitmatch.models.loading import Source

Detail = Annotated[bool, typer.Option("--detail", help="Print the evidence too.")]
ModelName = Annotated[
    str, typer.Argument(help="A checkpoint, a Hugging Face folder, or a hub name.")
]


@dataclass(frozen=True)
class Flags:
    """What `analyze`, `repair`, `compare`, `discover` and `track` all take."""

    task: Annotated[str | None, typer.Option(metavar="NAME", help="See: circuitmatch tasks.")] = (
        None
    )
    inputs: InputsPath = None
    longer: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Inputs beyond the training lengths, to diagnose on."),
    ] = None
    column: Column = None
    keep_empty: KeepEmpty = False
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the results go.")] = Path("out")
    seed: Seed = 0
    device: Device = "auto"
    lengths: Annotated[
        str | None,
        typer.Option(metavar="LOW..HIGH", help="To draw. Default: the training lengths."),
    ] = None
    pairs: Annotated[int, typer.Option(help="Behind each score. 0: by the model's size.")] = 0
    sequences: Annotated[int, typer.Option(help="The most to use. 0: by the model's size.")] = 0
    brief: Annotated[bool, typer.Option("--brief", help="Only give the verdict.")] = False
    add_bos: Annotated[
        bool | None, typer.Option(help="Put <bos> before inputs that lack it. Default: try both.")
    ] = None
    keep_padding: Annotated[
        bool | None, typer.Option(help="Let the model read the padding. Default: try both.")
    ] = None
    n_heads: Annotated[int | None, typer.Option(help="Per layer, if the file does not say.")] = None
    activation: Annotated[str | None, typer.Option(help="relu, gelu, gelu_new, ...")] = None
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The model's, as JSON.")] = (
        None
    )
    hypothesis: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", help='Test these sites, with no search: {"P": ["L0H0"]}'),
    ] = None
    module: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py:NAME", help="Run this to build the model; MODEL has its weights."
        ),
    ] = None
    bf16: Annotated[bool, typer.Option("--bf16", help="Run the model in bfloat16.")] = False
    detail: Detail = False

    def start(
        self, model: str, programs: list[Path], written: list[str], progress: Progress
    ) -> tuple["Model", dict[str, Any]]:
        """Check what is quick to check; then load the model, and gather the keyword arguments."""
        self.check([model], programs, written)
        progress("Loading the model", 0, 1)
        options, loaded = self.options(progress), self.load(model)
        progress("Loading the model", 1, 1)
        return loaded, options

    def check(self, models: Sequence[str], programs: list[Path], written: list[str]) -> None:
        """Refuse what can be refused before PyTorch is imported.

        `written` are the files of `out` that the command will write.
        """
        code = (self.module or "").rpartition(":")[0]
        read = [*models, *programs, self.inputs, self.longer, self.hypothesis, self.config, code]
        check_apart((self.out / name for name in written), read)
        _span(self.lengths)
        for path in filter(None, [self.inputs, self.longer]):
            check_size(path, "inputs file", MAX_BYTES)
        if self.hypothesis:
            check_size(self.hypothesis, "hypothesis", MAX_BYTES)
        for model in models:
            if Path(model).suffix in MODEL_SUFFIXES and not Path(model).expanduser().exists():
                raise InputError(f"there is no model at {model}")
        if self.task:
            cm.tasks.get(self.task)
        check_writable(self.out)

    def options(self, progress: Progress) -> dict[str, Any]:
        import_engine()
        settings = cm.Settings(
            seed=self.seed,
            pairs=self.pairs,
            sequences=self.sequences,
            lengths=_span(self.lengths),
            brief=self.brief,
            add_bos=self.add_bos,
            keep_padding=self.keep_padding,
            column=self.column,
            keep_empty=self.keep_empty,
        )
        given = {"task": self.task, "inputs": self.inputs, "longer": self.longer}
        return {**given, "settings": settings, "progress": progress}

    def load(self, model: "Source") -> "Model":
        return cm.load_model(
            model,
            self.device,
            n_heads=self.n_heads,
            activation=self.activation,
            config=self.config,
            bf16=self.bf16,
            module=self.module,
        )


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of `Flags` in place of the command's parameter `flags`."""
    own, shared = dict(inspect.signature(command).parameters), inspect.signature(Flags).parameters
    del own["flags"]

    @wraps(command)
    def wrapper(**values: Any) -> None:
        if values.get("model", "").endswith((".crasp", ".cr")):
            order = (
                f"{command.__name__} MODEL{'' if command.__name__ == 'discover' else ' PROGRAM'}"
            )
            raise InputError(f"{values['model']} is a program; the order is: {order}")
        flags = Flags(**{name: values.pop(name) for name in shared})
        command(flags=flags, **values)

    parameters = own | dict(shared)
    wrapper.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    wrapper.__annotations__ = {name: x.annotation for name, x in parameters.items()}
    return wrapper


def _span(text: str | None) -> tuple[int, int] | None:
    if not text:
        return None
    found = re.fullmatch(r"(\d{1,9})(?:\.\.|-)(\d{1,9})", text)
    if not found or int(found[1]) > int(found[2]):
        raise InputError(f"--lengths takes a range such as 1..50, not {text}")
    return int(found[1]), int(found[2])
