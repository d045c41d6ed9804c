"""Reads ranges of rows from safetensors files."""

import functools
import json
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from octavo.checkpoint.config import read_json, refuse_lfs_pointer
from octavo.formats import FP8

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": FP8,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I64": torch.int64,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_PICKLES = (".bin", ".bin.index.json", ".pt", ".pth", ".ckpt", ".pkl")
_LONGEST_NAME = 255
# One thread copies from the page cache at only a few GB/s.
_THREADS = 4
_PIECE_BYTES = 4 << 20


@dataclass(frozen=True)
class Header:
    """Where a tensor lies. `dtype` is safetensors' name for it, and `offset` counts from the start of the file."""

    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    stored_name: str | None = None  # where the file has a name of its own for it


def shard_names(folder: Path) -> list[str]:
    """The files that transformers would read. Others, such as Mistral's consolidated copy, are left alone."""
    if (folder / _SINGLE).is_file():
        return [_SINGLE]
    if not (folder / _INDEX).is_file():
        _refuse_pickles(folder, [file.name for file in folder.iterdir() if file.name != "training_args.bin"])
        return [_SINGLE]
    files = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise ValueError(f"{folder / _INDEX} has no weight_map")
    for name in files.values():
        if not isinstance(name, str) or Path(name).name != name or name == ".." or len(name) > _LONGEST_NAME:
            raise ValueError(f"{folder / _INDEX} names the shard {name!r}, which is no file of its folder")
    _refuse_pickles(folder, files.values())
    return sorted(set(files.values()))


def _refuse_pickles(folder: Path, names: Iterable[str]) -> None:
    if pickles := sorted(name for name in names if name.lower().endswith(_PICKLES)):
        raise ValueError(
            f"{folder} is a pickle checkpoint ({pickles[0]}), and loading one can run code; "
            "Octavo reads safetensors and GGUF"
        )


class Shards:
    """The tensors of a checkpoint. They are read, not mapped: mapped pages count as the process's memory."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.headers: dict[str, Header] = {}
        for file in files:
            for name, header in _read_headers(file).items():
                if name in self.headers:
                    raise ValueError(f"tensor {name!r} is in both {self.headers[name].file.name} and {file.name}")
                self.headers[name] = header

    @functools.cached_property
    def _readers(self) -> ThreadPoolExecutor:
        """They are kept, since a large model has thousands of segments. They end with this object."""
        return ThreadPoolExecutor(_THREADS, "octavo-reader")

    def read(self, name: str, rows: range, device: torch.device, row_shape: tuple[int, ...] | None = None) -> Tensor:
        """Those `rows` of a tensor in its stored dtype, seen as `[-1, *row_shape]`. A scalar has one row."""
        header = self.headers[name]
        dtype, row_shape = DTYPES[header.dtype], header.shape[1:] if row_shape is None else row_shape
        row_bytes = math.prod(row_shape) * dtype.itemsize
        host = torch.empty(len(rows) * row_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
        buffer = host.numpy().data

        def read_piece(start: int) -> None:
            piece = buffer[start : start + _PIECE_BYTES]
            with header.file.open("rb") as file:
                file.seek(header.offset + rows.start * row_bytes + start)
                if file.readinto(piece) != len(piece):
                    raise ValueError(f"shard {header.file} was truncated while {name!r} was being read")

        if len(buffer) <= _PIECE_BYTES:
            read_piece(0)
        else:
            list(self._readers.map(read_piece, range(0, len(buffer), _PIECE_BYTES)))
        # Torch reuses a pinned buffer only after its copy has ended, so the next read overlaps this upload.
        return host.to(device, non_blocking=True).view(dtype).view(len(rows), *row_shape)

    def read_columns(self, name: str, rows: range, width: int, columns: range, device: torch.device) -> Tensor:
        """Those `columns` of `rows`, of a tensor seen as `[-1, width]`.

        The rows are mapped for the moment, since a read for each would take a system call per few hundred bytes.
        """
        header = self.headers[name]
        dtype = DTYPES[header.dtype]
        size = dtype.itemsize
        offset, shape = header.offset + rows.start * width * size, (len(rows), width * size)
        if header.file.stat().st_size < offset + math.prod(shape):
            raise ValueError(f"shard {header.file} was truncated while {name!r} was being read")
        host = torch.empty((len(rows), len(columns)), dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
        mapped = np.memmap(header.file, np.uint8, "r", offset, shape)
        host.view(torch.uint8).numpy()[:] = mapped[:, columns.start * size : columns.stop * size]
        return host.to(device, non_blocking=True)


def _read_headers(path: Path) -> dict[str, Header]:
    if not path.is_file():
        raise ValueError(f"the weights file {path} is missing; Octavo reads {_SINGLE} or {_INDEX}, and never a pickle")
    refuse_lfs_pointer(path)
    try:
        # The library checks the header against the file's length, but does not tell where the tensors lie.
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length))
    except SafetensorError as error:
        flaw = "is truncated, claims more bytes than it has, or is no safetensors file"
        raise ValueError(f"shard {path} {flaw}: {error}") from error
    except OSError as error:
        raise ValueError(f"cannot read shard {path}: {error}") from error
    return {
        name: Header(path, entry["dtype"], tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
        for name, entry in entries.items()
        if name != "__metadata__"
    }
