"""Nested lists and dicts of tensors in a file: NumPy's .npz, with their structure as JSON, and no pickle."""

import json
import os
import tempfile
from datetime import date, datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_READERS = {"$tuple": tuple, "$datetime": datetime.fromisoformat, "$date": date.fromisoformat}


def require_folder(path: Path, name: str) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise ValueError(f"`{name}` is {path}. Name a file in a folder that exists.")


def _plain(x: Any, arrays: dict[str, Any]) -> Any:
    """`x` for JSON. Its arrays go to `arrays`."""
    if isinstance(x, Tensor | np.ndarray) and (isinstance(x, Tensor) or not x.dtype.hasobject):
        arrays[name := str(len(arrays))] = x.numpy(force=True) if isinstance(x, Tensor) else x
        return {"$tensor" if isinstance(x, Tensor) else "$array": name}
    if isinstance(x, dict) and all(isinstance(key, str) and key[:1] != "$" for key in x):
        return {key: _plain(value, arrays) for key, value in x.items()}
    if isinstance(x, list | tuple):
        parts = [_plain(part, arrays) for part in x]
        return parts if isinstance(x, list) else {"$tuple": parts}
    if isinstance(x, date):
        return {"$datetime" if isinstance(x, datetime) else "$date": x.isoformat()}
    if isinstance(x := x.item() if isinstance(x, np.generic) else x, str | int | float | None):
        return x
    raise TypeError(f"A {type(x).__name__} cannot be saved. Use text, numbers or dates as labels, and arrays as data.")


def write(path: Path, kind: str, version: int, contents: Any) -> None:
    """Whatever happens meanwhile, `path` holds all of the earlier file or all of the new one."""
    arrays: dict[str, Any] = {}
    header = json.dumps({"kind": kind, "version": version, "contents": _plain(contents, arrays)})
    path = path.resolve()  # a link stays a link
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        with open(draft := Path(folder, path.name), "wb") as file:
            np.savez(file, header=np.bytes_(header), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: Path, kind: str, version: int) -> Any:
    """What `write` was given, with tensors on the CPU."""

    def revived(x: dict[str, Any]) -> Any:
        key, value = next(iter(x.items()), ("", None))
        if key in ("$tensor", "$array"):
            return torch.from_numpy(arrays[value]) if key == "$tensor" else arrays[value]
        return _READERS[key](value) if key in _READERS else x  # type: ignore[operator]

    with open(path, "rb") as file:
        try:
            with np.load(file, allow_pickle=False) as arrays:
                header = json.loads(arrays["header"].item(), object_hook=revived)
            found = header["kind"], header["version"]
        except MemoryError:
            raise
        except Exception:  # damage shows in many ways, and zipfile's checksums catch the quiet ones
            found = None, 0
    if found[0] != kind:
        raise ValueError(f"{path} is damaged, or is not a {kind} of pyro_mtgp. Pass another path.")
    if found[1] > version:
        raise ValueError(f"{path} has format {found[1]}, and this pyro_mtgp reads up to {version}. Upgrade it.")
    return header["contents"]
