from typing import NamedTuple

import pytest

from diffusers_omni_quant.cli import main
from tests.quality.support import offline, random_backbone  # noqa: F401


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def omni_quant(capsys, monkeypatch, tmp_path):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run
