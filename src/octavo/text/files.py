"""Reads the text that users save: prompts and templates."""

import io
import os
from pathlib import Path


def decode_text(data: bytes, source: str) -> str:
    """UTF-8, with or without a byte order mark, with any kind of line end."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} is not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


def read_text(path: Path) -> str:
    try:
        return decode_text(Path(os.path.expanduser(path)).read_bytes(), str(path))  # noqa: PTH111
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
