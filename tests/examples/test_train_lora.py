import numpy
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from diffusers_omni_quant import miniature
from examples import train_lora


@pytest.fixture
def pictures(tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for name, size in (("red", (64, 64)), ("green", (90, 70))):
        picture = Image.new("RGB", size, "blue")
        ImageDraw.Draw(picture).ellipse((10, 10, 54, 54), outline=name, width=10)
        picture.save(folder / f"{name}.png")
        (folder / f"{name}.txt").write_text(f"a {name} ring on blue")
    return folder


def run(pictures, *arguments):
    train_lora.main([str(pictures), str(pictures.parent / "lora"), "--model", str(miniature.PATH), *arguments])


def test_the_lora_lowers_a_dense_pipeline_s_loss(pictures, fast_paths):
    run(pictures, "--steps", "8", "--learning-rate", "3e-3", "--resolution", "64")
    pipe = DiffusionPipeline.from_pretrained(miniature.PATH, dtype=torch.float32)
    examples = train_lora.encode(pipe, train_lora.read_captions(pictures), 64)

    @torch.no_grad()
    def loss():
        torch.manual_seed(1)
        return sum(train_lora.flow_loss(pipe.transformer, example, pipe.device) for example in examples * 2)

    before = loss()
    pipe.load_lora_weights(pictures.parent / "lora")
    assert loss() < 0.8 * before
    with pytest.raises(SystemExit):  # It would overwrite the first.
        run(pictures)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "red.txt").unlink(), "red.txt"),
        (lambda folder: (folder / "red.png").write_text("text"), "red.png"),
        (lambda folder: (folder / "red.txt").write_bytes(b"\xff\xfea"), "red.txt"),
        (lambda folder: [path.unlink() for path in folder.glob("*.png")], "holds no picture"),
    ],
)
def test_a_bad_folder_is_refused_before_the_load(pictures, capsys, damage, message):
    damage(pictures)
    with pytest.raises(SystemExit):
        run(pictures)
    assert message in capsys.readouterr().err


def test_an_error_loses_no_finished_step(pictures, monkeypatch, capsys):
    flow_loss, factors = train_lora.flow_loss, iter([1, torch.nan])
    monkeypatch.setattr(train_lora, "flow_loss", lambda *arguments: flow_loss(*arguments) * next(factors))
    with pytest.raises(RuntimeError, match="non-finite"):
        run(pictures, "--quantization", "none")
    weights = load_file(pictures.parent / "lora/pytorch_lora_weights.safetensors")
    assert "after 1 steps" in capsys.readouterr().out and all(each.isfinite().all() for each in weights.values())


def test_sixteen_bits_and_utf_16_read_as_eight_do(pictures):
    grey = Image.open(pictures / "red.png").convert("L")
    grey.save(pictures / "red.png")
    Image.fromarray(numpy.asarray(grey).astype("uint16") * 257).save(pictures / "green.png")
    (pictures / "green.txt").write_text("a red ring on blue", "utf-16")
    pipe = DiffusionPipeline.from_pretrained(miniature.PATH, dtype=torch.float32)
    torch.testing.assert_close(*train_lora.encode(pipe, train_lora.read_captions(pictures), 64))
