import io
import sys
from typing import NamedTuple

import pytest

from octavo.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def run_octavo(capsys, *arguments, stdin=b""):
    """Runs the command in this process, which spares each test the import of torch."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        main([str(argument) for argument in arguments])
    return Outcome(ended.value.code, *capsys.readouterr())


def refusal_of(capsys, *arguments, stdin=b""):
    """The one line that a mistake gives."""
    code, out, err = run_octavo(capsys, *arguments, stdin=stdin)
    assert (code, out, len(err.splitlines())) == (2, "", 1), err
    return err
