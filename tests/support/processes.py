import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def child_environment(*python_path):
    """A user's environment, without the tests' interpreter. It finds the package in `python_path`, or the checkout."""
    paths = os.pathsep.join(map(str, python_path or [ROOT / "src"]))
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {"PYTHONPATH": paths}
