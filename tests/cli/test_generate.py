"""Many results from one load, what a PNG says of itself, `--like`, LoRAs by expert, and the limits of memory."""

import json
import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import diffusers
import pytest
import safetensors.torch
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from diffusers_omni_quant import export_gguf
from diffusers_omni_quant.cli import options
from diffusers_omni_quant.cli.metadata import public_name
from diffusers_omni_quant.pipeline.opening import load_pipeline
from diffusers_omni_quant.pipeline.running import draw
from tests.cli.conftest import DRAW, DRAW_ANY
from tests.comparison.support import write_lora
from tests.placement.support import tight
from tests.support import simulated_gpu
from tests.support.pipelines import build_pipeline
from tests.support.shallow import SHALLOW

MODEL, SIZES = SHALLOW, DRAW[2:]


def pixels(path):
    with Image.open(path) as picture:
        return picture.tobytes()


def text_of(path):
    with Image.open(path) as picture:
        return picture.text


@pytest.fixture
def generate(omni_quant):
    """Gives what the command's JSON lists, and its stderr."""

    def run(*flags, model=MODEL):
        outcome = omni_quant("generate", model, *flags, "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)["results"], outcome.err

    return run


def test_every_prompt_gets_every_seed_from_one_load_under_a_safe_name(generate, drawn):
    prompts = [DRAW[1], "../../con: *?\x1b[0m", "雪" * 300]
    Path("prompts.txt").write_text("\n".join(prompts[2:]), encoding="utf-8")
    given = "--prompt", prompts[0], "--prompt", prompts[1], "--prompts-file", "prompts.txt"
    with mock.patch.object(options, "load_pipeline", wraps=load_pipeline) as load:
        results, progress = generate(*given, *SIZES, "--seed", 7, "--count", 2)
    assert load.call_count == 1 and "[6/6] Wrote" in progress
    assert [(each["prompt"], each["seed"]) for each in results] == [(p, seed) for p in prompts for seed in (7, 8)]
    names = sorted(path.name for path in Path("pictures").iterdir())
    assert names[::2] == ["001-a-red-circle-on-blue-7.png", "003-con-0m-7.png", f"005-{'雪' * 48}-7.png"]
    assert pixels(results[1]["file"]) == drawn("--seed", 8) != pixels(results[0]["file"])


def test_what_is_done_outlives_an_interrupt_and_is_not_replaced(omni_quant):
    results = [[Image.new("RGB", (8, 8))], KeyboardInterrupt]
    with mock.patch("diffusers_omni_quant.cli.generate.draw", side_effect=results):
        assert omni_quant("generate", MODEL, *DRAW, "--count", 3, "--out", "some").code == 130
    (kept,) = Path("some").iterdir()
    outcome = omni_quant("generate", MODEL, *DRAW, "--count", 3, "--out", "some")
    assert outcome.code == 2 and "--overwrite" in outcome.err and pixels(kept) == bytes(192)


def test_all_that_a_call_makes_is_kept_beside_what_is_there(generate):
    Path("picture-2.png").write_text("mine")
    results, _ = generate(*DRAW, "--set", "num_images_per_prompt=3")
    assert [each["file"] for each in results] == ["picture.png", "picture-3.png", "picture-4.png"]
    assert len({pixels(each["file"]) for each in results}) == 3 and Path("picture-2.png").read_text() == "mine"


def test_the_layers_of_a_picture_are_all_results():
    layers = [Image.new("RGBA", (8, 8), colour) for colour in ("red", "blue")]
    kind = type("Layers", (), {"__call__": lambda self, prompt, generator: SimpleNamespace(images=[layers])})
    assert draw(kind(), "a", 0, {}) == layers


def test_a_png_says_how_it_was_made_and_is_made_again(generate, tmp_path):
    (private := tmp_path / "private").mkdir()
    file = export_gguf(MODEL, private / "tuned.gguf", quant_type="Q8_0")
    spec = {"transformer": {"method": "gguf", "gguf_model": str(file), "compute": "exact"}, "text_encoder": "Q2_K"}
    lora, prompt = ("--lora", write_lora(private / "style.safetensors")), 'a red "circle", 雪\non blue'
    flags = *SIZES, "--seed", 5, "--dtype", "float32", "--quantization", json.dumps(spec), "--lora-scale", 0.5
    generate("--prompt", prompt, *flags, *lora, "--out", "first.png")

    text = text_of("first.png")
    start, _, last = text["parameters"].rpartition("\n")
    fields = dict(re.findall(r'(\w[\w ]*): ("(?:\\.|[^\\"])*"|[^,]*)(?:, |$)', last))
    expected = {"Steps": "2", "CFG scale": "4.0", "Seed": "5", "Size": "64x64", "Model": "miniature"}
    assert start == prompt and fields.items() >= (expected | {"Loras": '"style.safetensors: 0.5"'}).items()
    assert json.loads(text["omni_quant"])["files"] == {"transformer": "tuned.gguf"}
    assert not re.search("private|/", "".join(text.values()))

    again = "--like", "first.png", *lora, "--file", f"transformer={file}"
    assert "was made with" not in generate(*again, "--out", "again.png")[1]
    assert pixels("again.png") == pixels("first.png") and text_of("again.png").keys() == text.keys()
    (result,), _ = generate(*again, "--seed", 0, "--width", 32, "--no-metadata")
    assert (result["prompt"], result["seed"], result["width"], result["height"]) == (prompt, 0, 32, 64)
    assert not text_of(result["file"])
    _, notes = generate("--like", "first.png", "--out", "bare.png", model=shutil.copytree(MODEL, "other"))
    assert "the model miniature; --file transformer=tuned.gguf; --lora style.safetensors" in notes


def test_loras_of_one_name_keep_their_scales_and_unused_attention_is_named(generate):
    loras = []
    for name in ("style", "face"):
        Path(name).mkdir()
        loras += ["--lora", write_lora(Path(name, "weights.safetensors"))]
    generate(*DRAW, *loras, "--lora-scale", 0.2, "--lora-scale", 0.9, "--out", "first.png")
    generate("--like", "first.png", *loras, "--out", "again.png")
    assert pixels("again.png") == pixels("first.png")
    _, notes = generate("--like", "first.png", *loras[:2], "--quantization", "int8", "--attention", "sparse")
    assert "made with --lora weights.safetensors" in notes and "transformer ran no sparse attention" in notes


def test_a_png_records_what_auto_chose(generate):
    generate(*DRAW, "--quantization", "auto")
    assert "auto" not in json.loads(text_of("picture.png")["omni_quant"])["quantization"].values()
    generate("--like", "picture.png", "--out", "again.png")
    assert pixels("again.png") == pixels("picture.png")


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("owner/repo:Q4_K_M", "owner/repo:Q4_K_M"),
        ("clients/acme/style.safetensors", "style.safetensors"),
        ("~/models/flux/", "flux"),
        ("C:\\Users\\me\\flux.gguf", "flux.gguf"),
        ("https://me:hf_secret@huggingface.co/a/b/resolve/main/f.gguf?token=hf_secret", "f.gguf"),
    ],
)
def test_a_name_has_no_local_folder_and_no_token(reference, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clients").mkdir()
    assert public_name(reference) == name


def forged(**changes):
    record = {"version": 1, "prompt": "a", "seed": 0, "dtype": "float32", "model": "miniature", "quantization": {}}
    record |= {"call": {}, "files": {}, "inputs": [], "loras": []}
    (text := PngInfo()).add_text("omni_quant", json.dumps(record | changes))
    Image.new("RGB", (8, 8)).save("forged.png", pnginfo=text)
    return "--like", "forged.png", *SIZES


def test_a_picture_picks_no_file(generate):
    plain, _ = generate(*forged(), "--out", "plain.png")
    Path("bait.safetensors").write_text("Loading this would fail.")
    bait = {"transformer": {"method": "none", "WEIGHTS": "bait.safetensors"}}
    changes = {"model": "elsewhere", "quantization": bait, "files": {"vae": "bait.safetensors"}}
    changes |= {"call": {"image": "bait", "output_type": "pt"}, "loras": [{"name": "bait.safetensors", "scale": 1}]}
    results, notes = generate(*forged(**changes))
    assert pixels(results[0]["file"]) == pixels(plain[0]["file"])
    assert all(part in notes for part in ("elsewhere", "--file transformer=bait", "--file vae=bait", "--lora", "image"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization": {"transformer": "owner/repo:Q4_K_M"}}, "Unknown quantization method"),
        ({"quantization": {"transformer": ["x"]}}, "damaged"),
        ({"seed": -1}, "damaged, at 'seed'"),
        ({"prompt": None}, "damaged, at 'prompt'"),
        ({"loras": [3]}, "damaged, at 'loras'"),
        ({"version": 2}, "newer"),
        ({"call": {"guidance_scale": "high"}}, "takes a number"),
    ],
)
def test_a_picture_s_bad_text_gets_one_line(omni_quant, changes, cause):
    outcome = omni_quant("generate", MODEL, *forged(**changes))
    assert outcome.code == 2 and cause in outcome.err and outcome.err.count("\n") == 1


def test_each_expert_gets_its_own_lora_and_every_video_is_kept(generate, omni_quant):
    (source := build_pipeline("wan")).save_pretrained("wan")
    width = source.transformer.blocks[0].attn1.to_q.in_features
    for name, value in (("high_noise", 1.0), ("low_noise", 2.0)):
        weights = {"A": torch.full((2, width), value), "B": torch.ones(width, 2) / width}
        state = {f"transformer.blocks.0.attn1.to_q.lora_{part}.weight": each for part, each in weights.items()}
        safetensors.torch.save_file(state, f"{name}.safetensors")
    pair = "--lora", "transformer=high_noise.safetensors", "--lora", "transformer_2=low_noise.safetensors"
    flags = *pair, "--lora-scale", 1, "--lora-scale", 3, "--dtype", "float32"
    assert (
        omni_quant("quantize", "wan", "--quantization", '{"text_encoder": "int8"}', *flags, "--out", "fused").code == 0
    )
    fused = diffusers.DiffusionPipeline.from_pretrained("fused")
    for name, change in (("transformer", 2), ("transformer_2", 12)):
        new, old = (getattr(each, name).blocks[0].attn1.to_q.weight for each in (fused, source))
        torch.testing.assert_close(new, old + change / width)

    results, _ = generate(*DRAW_ANY, *pair[2:], "--frames", 5, "--set", "num_videos_per_prompt=2", model="wan")
    assert [(each["file"], each["frames"]) for each in results] == [("video.mp4", 5), ("video-2.mp4", 5)]
    with pytest.warns(UserWarning, match="low_noise.safetensors goes into both experts"):
        load_pipeline("wan", lora="low_noise.safetensors")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "command",
    [
        ("generate", *DRAW),
        ("compare", *DRAW, "--quantization", "int8"),
        ("quantize", "--quantization", "int8", "--out", "saved"),
        ("quantize", "--calibrate", "--quantization", "Q4_K", "--out", "saved"),
    ],
    ids=lambda command: " ".join(command[:2]),
)
def test_every_command_keeps_the_limits_and_its_errors_name_them(omni_quant, command):
    with simulated_gpu():
        outcome = omni_quant(command[0], MODEL, *command[1:], "--gpu-memory", "1KiB")
    assert outcome.code == 2 and "Raise --gpu-memory" in outcome.err and "max_memory" not in outcome.err


def test_weights_that_fit_no_memory_wait_in_the_folder(omni_quant, drawn, monkeypatch):
    monkeypatch.setenv("OMNI_QUANT_CACHE_SIZE", "0")
    expected = drawn(*(setting := ("--quantization", "Q8_0")))
    with simulated_gpu() as card, warnings.catch_warnings(action="ignore"):
        limit = tight(load_pipeline(MODEL, "Q8_0"))[0]
        flags = *setting, "--gpu-memory", limit, "--host-memory", "1MiB"
        refused = omni_quant("generate", MODEL, *DRAW, "--overwrite", *flags)
        assert refused.code == 2 and "Raise --host-memory or give --offload-folder" in refused.err
        assert drawn(*flags, "--offload-folder", "spare") == expected
        folders = (), ("--offload-folder", "spare")
        plans = [json.loads(omni_quant("inspect", MODEL, *flags, *each, "--json").out) for each in folders]
    assert 0 < card.peak <= limit and [plan["placement"]["fits"] for plan in plans] == [False, True]
