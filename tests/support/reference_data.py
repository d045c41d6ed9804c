"""Checkpoints and configs that are kept outside the repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("OCTAVO_TEST_DATA", Path(__file__).resolve().parents[3] / "shared"))


def reference_path(name):
    """The path of `name` in the test data; skips the test where it is absent."""
    if not (ROOT / name).exists():
        pytest.skip(f"{name} is not in {ROOT}; set OCTAVO_TEST_DATA to a folder that has it")
    return ROOT / name
