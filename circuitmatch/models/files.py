"""Reading a model's file without running any of it.

PyTorch's restricted unpickler refuses newer protocols and most containers. Here no name in a pickle
is ever imported: each becomes `Inert`, except the few that describe tensors and numbers.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from circuitmatch.errors import ModelError

_SCALARS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "b1": "?"}
_DTYPES = {name: x for name, x in vars(torch).items() if isinstance(x, torch.dtype)}
_STORAGES = {"Byte": "uint8", "Char": "int8", "ComplexFloat": "complex64"}
_MOST_COMPRESSED = 100


class Inert(dict):
    """Stands in for each class and function that a pickle names, and only keeps their data."""

    named = ""
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.arguments = args

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})

    def append(self, item: Any) -> None:
        self[len(self)] = item


def entries(value: Any) -> dict[Any, Any]:
    """Return the items of a dict, or the attributes of an object. OmegaConf wraps both in nodes."""
    if not isinstance(value, Inert):
        return value if isinstance(value, dict) else {}
    own = vars(value)
    if isinstance(content := own.get("_content"), dict):
        return {key: getattr(x, "_val", x) for key, x in content.items()}
    return {key: x for key, x in own.items() if key != "arguments"} | value


def check_real(path: Path) -> bytes:
    """Return the file's first bytes; refuse one that is unreadable or only a pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"cannot read the model {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the model; run git lfs pull")
    return start


def read(path: Path) -> Any:
    """Read a PyTorch or safetensors file. Objects of classes that it names come back as `Inert`."""
    start = check_real(path)
    if start[8:9] != b"{" and not start.startswith((b"PK", b"\x80")):
        raise ModelError(
            f"{path} is {'not a checkpoint' if start else 'empty'}; give a PyTorch or safetensors "
            "file, or a Hugging Face folder, as the model, and the program after it"
        )
    try:
        # A safetensors file starts with the size of its header, which may be any bytes.
        if start[8:9] == b"{":
            return _from_safetensors(path)
        if start.startswith(b"PK"):
            return _from_archive(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} holds Python objects that cannot be read without running code; save it again "
            "with torch.save(model.state_dict(), path)"
        ) from None
    except ModelError:
        raise
    except Exception:  # A damaged archive surfaces as almost any exception.
        raise ModelError(f"{path} is truncated or damaged; copy or download it again") from None


def read_pickle(path: Path) -> Any:
    """Read what `pickle.dump` or `torch.save` wrote, such as a config."""
    if check_real(path).startswith(b"PK"):
        return read(path)
    try:
        return _Unpickler(path.read_bytes()).load()
    except Exception:  # As for an archive.
        raise ModelError(f"{path} is not a pickle, or is damaged") from None


def _from_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        about = file.metadata() or {}
    # Of tied weights, one is stored, and the metadata gives the others' names.
    tied = {key: weights[x] for key, x in about.items() if x in weights}
    return {"state_dict": tied | weights, "config": about}


def _from_archive(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = {x.filename.partition("/")[2]: x for x in archive.infolist()}
        if "constants.pkl" in members:
            raise ModelError(f"{path} is TorchScript, which is code; save its state_dict()")
        if sum(x.file_size for x in members.values()) > _MOST_COMPRESSED * path.stat().st_size:
            raise ModelError(f"{path} would unpack to over {_MOST_COMPRESSED} times its size")
        storages: dict[str, Tensor] = {}

        def storage(reference: Any) -> Tensor:
            _, kind, key, *_ = reference
            if key not in storages:
                raw = bytearray(archive.read(members[f"data/{key}"]))
                name = kind.named.rpartition(".")[2].removesuffix("Storage")
                dtype = _DTYPES.get(_STORAGES.get(name, name.lower()), torch.uint8)
                storages[key] = torch.frombuffer(raw or bytearray(16), dtype=dtype)
            return storages[key]

        unpickler = _Unpickler(archive.read(members["data.pkl"]))
        unpickler.persistent_load = storage  # type: ignore[method-assign]
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> Any:
        """Return a harmless stand-in for a name.

        It is made afresh, since a pickle may set attributes on what it is given.
        """
        own = {
            "_rebuild_tensor_v2": lambda data, offset, size, stride, *_: Tensor.as_strided(
                data, size, stride, offset
            ),
            "_rebuild_parameter": lambda tensor, *_: tensor,
            "_rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "_rebuild_from_type_v2": lambda rebuild, _, arguments, *rest: rebuild(*arguments),
            "OrderedDict": lambda *items: OrderedDict(*items),
            "scalar": lambda dtype, raw: _scalar(dtype, raw),
            "encode": lambda text, _: str.encode(text, "latin1"),
        }
        if name in own and module.partition(".")[0] in ("torch", "numpy", "_codecs", "collections"):
            return own[name]
        return type("Inert", (Inert,), {"named": f"{module}.{name}"})


def _scalar(dtype: Any, raw: bytes) -> Any:
    """Return a NumPy scalar as a Python one."""
    code = _SCALARS.get(dtype.arguments[0])
    return struct.unpack((">" if dtype.state[1] == ">" else "<") + code, raw)[0] if code else None
