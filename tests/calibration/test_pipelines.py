"""`calibrate` and its command, on the trained miniature and on other families' pipelines."""

import json
import re

import diffusers
import gguf
import pytest
import torch
from PIL import Image

from diffusers_omni_quant import GGUFConfig, calibrate, export_gguf, miniature, report
from diffusers_omni_quant.calibration import calls, moments
from diffusers_omni_quant.cli import main
from diffusers_omni_quant.layers import packed_layers
from diffusers_omni_quant.pipeline.opening import load_pipeline
from tests.comparison.support import QUICK
from tests.support.models import relative_error
from tests.support.pipelines import build_pipeline

pytestmark = pytest.mark.slow

SEEN = ("a green square on white", "a purple cross on orange", "a black circle on yellow", "a blue triangle on red")
SIZE = 3_256_000  # Just over that of the miniature's Q4_K file, with the scales that its rows have in memory.


def latents(pipe):
    """Of prompts and noise that calibration never saw."""
    # Drawn here, since in some releases of torch a seed gives other noise in bfloat16.
    noise = torch.randn(len(miniature.PROMPTS), 32, 8, 8, generator=torch.Generator().manual_seed(99))
    return pipe(prompt=list(miniature.PROMPTS), latents=noise, output_type="latent", **QUICK).images


def payloads(model):
    return {name: layer.qweight.cpu().numpy().tobytes() for name, layer in packed_layers(model).items()}


def layers(pipe, component="transformer"):
    return [layer for layer in report(pipe).components[component].layers if layer.format.startswith("Q")]


@pytest.fixture(scope="module")
def rounded():
    return calibrate(miniature.PATH, SEEN, quant_type="Q4_K", dtype=torch.float32, **QUICK)


@pytest.fixture(scope="module")
def planned():
    return calibrate(load_pipeline(miniature.PATH), SEEN, size=SIZE, **QUICK)


def test_rounding_beats_plain_and_planning_beats_both(rounded, planned, device):
    expected, plain = (
        latents(load_pipeline(miniature.PATH, spec, dtype=torch.float32).to(device))
        for spec in (None, {"transformer": "Q4_K"})
    )
    error = relative_error(latents(rounded), expected)
    assert error < 0.8 * relative_error(plain, expected)
    assert relative_error(latents(planned), expected) < error
    assert {layer.format for layer in layers(rounded)} == {"Q4_K"}


def test_a_seed_gives_the_same_bytes_however_many_layers_are_gathered_at_once(rounded, monkeypatch):
    def again(seed):
        return payloads(
            calibrate(miniature.PATH, SEEN, quant_type="Q4_K", dtype=torch.float32, seed=seed, **QUICK).transformer
        )

    assert again(1) != payloads(rounded.transformer)
    monkeypatch.setattr("diffusers_omni_quant.calibration.pipeline.Workspace", lambda d, _: moments.Workspace(d, 2**20))
    assert again(0) == payloads(rounded.transformer)


@pytest.mark.filterwarnings("error:The parts of")
def test_a_plan_fits_its_size_and_exports_packed_and_exactly(planned, tmp_path, device):
    path = export_gguf(planned, tmp_path / "planned.gguf")
    assert 0.99 * SIZE < path.stat().st_size <= SIZE and report(planned).components["transformer"].bytes <= SIZE
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}["double_blocks.0.img_attn.qkv.weight"]
    attn = planned.transformer.transformer_blocks[0].attn
    expected = torch.cat([layer.decode(torch.float32) for layer in (attn.to_q, attn.to_k, attn.to_v)]).cpu()
    assert torch.equal(torch.from_numpy(gguf.quants.dequantize(stored.data, stored.tensor_type)), expected)
    again = load_pipeline(miniature.PATH, {"transformer": GGUFConfig(path)})
    assert payloads(again.transformer) == payloads(planned.transformer)


def test_the_report_gives_each_layer_s_share_also_after_saving(planned, tmp_path, device):
    shares = {layer.name: layer.error_share for layer in layers(planned)}
    assert sum(shares.values()) == pytest.approx(1, abs=0.01) and len({layer.format for layer in layers(planned)}) > 1
    assert re.search(rf"Error\W+{max(shares, key=shares.get)} ", str(report(planned)))
    planned.save_pretrained(tmp_path)
    again = diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=torch.bfloat16).to(device)
    assert {layer.name: layer.error_share for layer in layers(again)} == shares
    assert torch.equal(latents(again), latents(planned))


def test_a_size_that_cannot_be_met_names_one_that_can(tmp_path):
    with pytest.raises(ValueError, match="smallest size is") as caught:
        calibrate(miniature.PATH, size="1MiB")
    least = int(re.search(r"(\d+) bytes", str(caught.value))[1])
    pipe = calibrate(miniature.PATH, SEEN[0], size=least, **QUICK)
    assert {layer.format for layer in layers(pipe)} == {"Q2_K"}
    assert export_gguf(pipe, tmp_path / "least.gguf").stat().st_size <= least


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either quant_type"),
        ({"quant_type": "Q4_K", "size": "3MiB"}, "either quant_type"),
        ({"quant_type": "Q9"}, "Q9"),
        ({"size": "lots"}, "not a size"),
        ({"quant_type": "Q4_K", "prompts": []}, "one or more prompts"),
        ({"quant_type": "Q4_K", "steps": 3}, "no 'steps'"),
    ],
)
def test_a_mistake_is_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        calibrate(miniature.PATH, **arguments)


def test_an_interrupt_leaves_a_loaded_pipeline_as_it_was(monkeypatch, device):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = latents(pipe := load_pipeline(miniature.PATH).to(device))
    monkeypatch.setattr(moments.Moments, "add", interrupt)
    with pytest.raises(KeyboardInterrupt):
        calibrate(pipe, SEEN[0], quant_type="Q4_K", **QUICK)
    assert not packed_layers(pipe.transformer) and torch.equal(latents(pipe), expected)


def test_the_sample_of_calls_covers_all_stages():
    model = torch.nn.Identity()
    with (sample := calls.Calls(model, 0)).recording():
        for step in list(range(50)) * 12:
            model(torch.tensor(step))
    seen = [int(sample.replay(index)) for index in range(len(sample))]
    assert len(seen) == calls.MOST_CALLS and {step // 10 for step in seen} == set(range(5))


def test_an_input_picture_reaches_calibration(rounded):
    picture = Image.new("RGB", (64, 64), "red")
    edited = calibrate(miniature.PATH, SEEN, quant_type="Q4_K", dtype=torch.float32, image=picture, **QUICK)
    assert payloads(edited.transformer) != payloads(rounded.transformer)


def test_the_command_gives_each_of_wan_s_experts_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    build_pipeline("wan").save_pretrained("wan")
    (tmp_path / "prompts.txt").write_text("a fox\r\n\r\nrain on a lake\r\n", encoding="utf-16")
    command = "quantize wan --calibrate prompts.txt --quantization Q4_K --out wan.gguf --json"
    command += " --height 32 --width 32 --frames 5 --set max_sequence_length=16"
    assert main([*command.split(), "--steps", "1"]) == 2 and "never ran transformer_2" in capsys.readouterr().err
    assert main([*command.split(), "--steps", "3"]) == 0
    assert json.loads(capsys.readouterr().out)["others"] == ["wan-transformer_2.gguf"]
    ours = load_pipeline("wan", {"transformer": "wan.gguf", "transformer_2": "wan-transformer_2.gguf"})
    plain = load_pipeline("wan", "Q4_K")
    for name in ("transformer", "transformer_2"):
        actual, expected = (payloads(getattr(pipe, name)) for pipe in (ours, plain))
        assert actual.keys() == expected.keys() and actual != expected


def test_the_command_has_prompts_of_its_own_and_saves_a_folder(tmp_path):
    flags = f"--calibrate --size {SIZE} --height 32 --width 32 --steps 1 --set max_sequence_length=16".split()
    assert main(["quantize", str(miniature.PATH), *flags, "--out", str(tmp_path / "saved")]) == 0
    assert all("calibrated" in layer.note for layer in layers(load_pipeline(tmp_path / "saved")))
