"""Nested lists and dicts of tensors in a file: NumPy's .npz, with their structure as JSON, and no pickle."""

import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


def write(path: Path, kind: str, version: int, contents: Any) -> None:
    """Whatever happens meanwhile, `path` holds all of the earlier file or all of the new one."""
    arrays: dict[str, Any] = {}

    def stored(x: Tensor) -> dict[str, str]:
        arrays[name := str(len(arrays))] = x.numpy(force=True)
        return {"$tensor": name}

    header = json.dumps({"kind": kind, "version": version, "contents": tree_map_only(Tensor, stored, contents)})
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        with open(draft := Path(folder, path.name), "wb") as file:
            np.savez(file, header=header, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: Path, kind: str, version: int) -> Any:
    """What `write` was given, with tuples as lists and tensors on the CPU."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            header = json.loads(
                str(arrays["header"]),
                object_hook=lambda x: torch.from_numpy(arrays[x["$tensor"]]) if "$tensor" in x else x,
            )
        found = header["kind"], header["version"]
    except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
        found = None, 0
    if found[0] != kind:
        raise ValueError(f"{path} is damaged, or is not a {kind} of pyro_mtgp. Pass another path.")
    if found[1] > version:
        raise ValueError(f"{path} has format {found[1]}, and this pyro_mtgp reads up to {version}. Upgrade it.")
    return header["contents"]
