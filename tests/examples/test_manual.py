"""The manual's programs run as they are printed, on small models in folders that have the repositories' names."""

import functools
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import av
import diffusers
import gguf
import pytest
import safetensors.torch
import torch
from PIL import Image

import diffusers_omni_quant
from diffusers_omni_quant import miniature, report
from tests.comparison.support import write_lora
from tests.support import modular, simulated_gpu
from tests.support.comfy import comfy_layer
from tests.support.hub import hub  # noqa: F401
from tests.support.pipelines import build_pipeline
from tests.support.published import original_rows, publish

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": 16}
DEV, KLEIN = "black-forest-labs/FLUX.2-dev", "black-forest-labs/FLUX.2-klein-4B"
CANNY = "InstantX/FLUX.1-dev-Controlnet-Canny"


def programs(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def run(heading):
    text = (ROOT / "docs/examples.md").read_text()
    exec(programs(text)[0] + programs(text.partition(f"## {heading}\n")[2])[0], names := {})
    return names["pipe"]


def made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def formats(pipe, name="transformer"):
    return {layer.format for layer in report(pipe).components[name].layers}


def shrink(monkeypatch, kind, **changes):
    call = kind.__call__
    smaller = functools.wraps(call)(lambda pipe, **given: call(pipe, **given | SMALL | changes))
    monkeypatch.setattr(kind, "__call__", smaller)


@pytest.fixture(autouse=True)
def small_calls(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shrink(monkeypatch, diffusers.Flux2Pipeline)
    shrink(monkeypatch, diffusers.Flux2KleinPipeline)
    shrink(monkeypatch, diffusers.WanPipeline, num_frames=5)


@pytest.fixture
def dev():
    """The transformer's tensors, in their original names."""
    (pipe := diffusers.DiffusionPipeline.from_pretrained(miniature.PATH, dtype=torch.float32)).save_pretrained(DEV)
    state = {name: tensor.numpy() for name, tensor in pipe.transformer.state_dict().items()}
    return {name: torch.from_numpy(array).bfloat16() for name, array in original_rows("flux2", state).items()}


def lead(page, **names):
    """Runs a page's first program. One that makes a config is then loaded with it."""
    exec(programs((ROOT / f"docs/{page}.md").read_text())[0], names := vars(diffusers_omni_quant) | names)
    if "config" in names:
        return diffusers.DiffusionPipeline.from_pretrained(DEV, quantization_config=names["config"], device_map="auto")
    return names.get("pipe") or names["result"]


def test_the_readme_s_program():
    build_pipeline("klein").save_pretrained(KLEIN)
    exec(programs(PAGES[0].read_text())[0], names := {})
    assert "INT8" in formats(names["pipe"]) & formats(names["pipe"], "text_encoder")
    assert names["pipe"].dtype == torch.bfloat16 and Image.open("fox.png").size == (32, 32)


@pytest.mark.parametrize(("page", "format"), [("choosing", "INT8"), ("layers", "FP8"), ("placement", "INT8")])
def test_a_page_s_first_program(dev, page, format):
    assert format in formats(lead(page), "text_encoder")


def test_loading_files():
    (pipe := build_pipeline("flux2")).save_pretrained(DEV)
    publish("flux2", pipe.transformer, made("unsloth/FLUX.2-dev-GGUF/dev-Q4_K_M.gguf"))
    Path(DEV, "text_encoder/model.safetensors").rename(made("ComfyUI/models/text_encoders/mistral.safetensors"))
    next(Path(DEV, "vae").glob("*.safetensors")).rename(made("ComfyUI/models/vae/flux2-vae.safetensors"))
    assert "Q8_0" in formats(loaded := lead("files")) and "INT8" in formats(loaded, "text_encoder")


def test_adapters_saving_and_export(dev):
    write_lora(made("loras/style.safetensors"))
    pipe = lead("compatibility", pipe=lead("choosing"))
    assert pipe.num_fused_loras == 1
    pipe.unload_lora_weights()
    lead("making", pipe=pipe)
    assert Path("flux2-int8/model_index.json").exists() and gguf.GGUFReader("dev-Q4_K_M.gguf").tensors


def test_comparing(monkeypatch):
    monkeypatch.setattr(diffusers.Flux2Pipeline, "__call__", diffusers.Flux2Pipeline.__call__.__wrapped__)
    assert len(lead("quality").to_dict()["runs"]) == 2 and Path("comparison/comparison.png").exists()


def test_a_modular_pipeline(monkeypatch):
    modular.save(modular.anima, Path("circlestone-labs/Anima-Base-v1.0-Diffusers").absolute())
    shrink(monkeypatch, diffusers.AnimaModularPipeline)
    assert "INT8" in formats(run("A modular pipeline")) and Image.open("anima.png").size == (32, 32)


def test_controlnet_and_two_pipelines(monkeypatch):
    (pipe := build_pipeline("flux1")).save_pretrained("black-forest-labs/FLUX.1-dev")
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    diffusers.FluxControlNetModel.from_transformer(pipe.transformer, **sizes).save_pretrained(CANNY)
    Image.linear_gradient("L").save("edges.png")
    for kind in (diffusers.FluxControlNetPipeline, diffusers.FluxPipeline, diffusers.FluxImg2ImgPipeline):
        shrink(monkeypatch, kind)
    with simulated_gpu():
        assert "INT8" in formats(run("ControlNet"), "controlnet") and Path("traced.png").exists()
        assert run("Two pipelines").vae.dtype == torch.bfloat16 and Path("oil.png").exists()


def test_publishing_and_working_offline(hub, monkeypatch):  # noqa: F811
    def upload(repo_id, folder_path, **_):
        hub.add(repo_id, shutil.copytree(folder_path, Path("uploaded").absolute()))

    build_pipeline("klein").save_pretrained(KLEIN)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("diffusers.utils.hub_utils.create_repo", lambda name, **_: SimpleNamespace(repo_id=name))
    monkeypatch.setattr("diffusers.utils.hub_utils.upload_folder", upload)
    assert "INT8" in formats(run("Publishing, and working offline")) and hub.downloads("me/klein-int8")


def test_editing():
    build_pipeline("klein").save_pretrained(KLEIN)
    Image.linear_gradient("L").resize((64, 64)).save("fox.png")
    assert "INT8" in formats(run("Editing")) and Image.open("night.png").size == (32, 32)


def test_wan_with_a_lora():
    (pipe := build_pipeline("wan")).save_pretrained("Wan-AI/Wan2.2-T2V-A14B-Diffusers")
    shapes = {"A": (2, 256), "B": (256, 2)}
    lora = {f"diffusion_model.blocks.0.self_attn.q.lora_{k}.weight": torch.ones(shape) for k, shape in shapes.items()}
    lora = {name.replace(".q.", f".{part}."): each.clone() for name, each in lora.items() for part in "qkvo"}
    lora |= {name.replace("self_", "cross_"): each.clone() for name, each in lora.items()}
    for noise, expert in (("High", pipe.transformer), ("Low", pipe.transformer_2)):
        publish("wan", expert, made(f"QuantStack/Wan2.2-T2V-A14B-GGUF/{noise}Noise/wan-Q4_K_M.gguf"))
        safetensors.torch.save_file(lora, made(f"loras/{noise.lower()}_noise.safetensors"))
    assert run("Wan 2.2 with a LoRA").get_list_adapters() == {"transformer": ["high"], "transformer_2": ["low"]}
    with av.open("fox.mp4") as video:
        assert video.streams.video[0].frames == 5


def test_a_comfy_file(dev):
    for name in [name for name, tensor in dev.items() if "blocks" in name and tensor.ndim == 2]:
        dev |= {name.removesuffix("weight") + end: part for end, part in comfy_layer("INT8", dev[name])[0].items()}
    safetensors.torch.save_file(dev, made("ComfyUI/models/diffusion_models/flux2-dev-int8.safetensors"))
    assert "INT8" in formats(run("A ComfyUI file")) and Path("comfy.png").exists()


def test_a_fine_tune(dev):
    safetensors.torch.save_file(dev, "my-finetune-bf16.safetensors")
    assert {"Q5_K", "Q6_K"} <= formats(run("A BF16 fine-tune")) and Path("tuned.png").exists()


def test_calibration(monkeypatch):
    shutil.copytree(miniature.PATH, KLEIN)
    monkeypatch.setattr("diffusers_omni_quant.calibration.pipeline.PROMPTS", miniature.PROMPTS[:1])
    assert "calibrated" in str(report(run("Calibration")))
    assert "Q8_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader("klein-calibrated.gguf").tensors}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], anchor


def test_the_reference_lists_the_public_surface():
    headings = " ".join(re.findall(r"^## .*", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))
    assert set(re.findall(r"`(\w+)", headings)) == set(diffusers_omni_quant.__all__)
