from typing import NamedTuple

import pytest
from PIL import Image

from diffusers_omni_quant.cli import main
from tests.comparison.support import offline, random_backbone  # noqa: F401
from tests.support.shallow import OUT_LAYERS_FLAGS, SHALLOW

DRAW_ANY = ("--prompt", "a red circle on blue", "--height", 64, "--width", 64, "--steps", 2)
DRAW_ANY += ("--set", "max_sequence_length=16")
DRAW = (*DRAW_ANY, *OUT_LAYERS_FLAGS)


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


@pytest.fixture
def drawn(omni_quant):
    """The pixels that `generate` draws with some flags."""

    def pixels(*flags, model=SHALLOW, draw=DRAW):
        outcome = omni_quant("generate", model, *draw, "--overwrite", *flags)
        assert outcome.code == 0, outcome.err
        with Image.open("picture.png") as image:
            return image.tobytes()

    return pixels
