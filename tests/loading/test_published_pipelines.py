"""Pipelines in which a file or a folder decides more than the settings name."""

import json

import diffusers
import pytest
import torch
from PIL import Image

from diffusers_omni_quant import calibrate, compare, export_gguf, fit, pipeline_config, quantize, report
from diffusers_omni_quant.cli import main
from diffusers_omni_quant.pipeline.opening import load_pipeline
from tests.comparison.support import offline, random_backbone  # noqa: F401
from tests.support import recorded as r
from tests.support.models import relative_error
from tests.support.pipelines import build_pipeline, tokenizer
from tests.support.published import formats, write_safetensors
from tests.support.recorded import Layout, assert_same, packed, small

pytestmark = pytest.mark.filterwarnings("ignore:.*stays unquantized")


def take_values(model, layout, values):
    """Gives the dense model what a file's tensors stand for."""
    state, counter = model.state_dict(), 0
    for tensor in state.values():  # Each element's number shows where the layout puts it.
        tensor.copy_(torch.arange(counter, counter := counter + tensor.numel()).view_as(tensor))
    flat = torch.empty(counter)
    for name, places in layout(model).items():
        flat[places.long()] = values[name]
    for tensor in state.values():
        tensor.copy_(flat[tensor.long()])


@pytest.fixture(scope="module")
def ideogram(tmp_path_factory):
    """The official folder, whose linear layers are all in FP8 with no config that says so, and its dense twin."""
    folder, text = tmp_path_factory.mktemp("ideogram"), r.QWEN3_VL["text_config"] | {"num_hidden_layers": 2}
    sizes = r.IDEOGRAM4_SIZES | {"attention_head_dim": 128}
    parts = {
        name: small("Ideogram4Transformer2DModel", **sizes) for name in ("transformer", "unconditional_transformer")
    }
    parts["unconditional_transformer"].layers[0].attention.to_v.weight.neg_()
    parts["text_encoder"] = small("Qwen3VLModel", **r.QWEN3_VL | {"text_config": text | {"vocab_size": 512}})
    words = tokenizer()
    words.chat_template = "{{ messages[0].content[0].text }}"
    vae, scheduler = build_pipeline("klein").vae, diffusers.FlowMatchEulerDiscreteScheduler()
    twin = diffusers.Ideogram4Pipeline(scheduler, vae, tokenizer=words, **parts)
    twin.save_pretrained(folder)
    for name, model in parts.items():
        layout = Layout() if name == "text_encoder" else r.IDEOGRAM4
        where = "language_model.layers" if name == "text_encoder" else "^(?!embed_image_indicator)"
        stored, _, values = packed(layout(model), "FP8", where, marks="")
        stored |= {n: t.expand(len(stored[n[:-6]])).clone() for n, t in stored.items() if n.endswith("_scale")}
        write_safetensors(next((folder / name).glob("*.safetensors")), stored)
        take_values(model, layout, values)
    config = folder / "text_encoder/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"ideogram_fp8_weight_only": True}))
    return folder, twin


@pytest.mark.parametrize(
    ("spec", "placing", "kept"),
    [
        ("fp8", {}, ("FP8", "FP8", "FP8")),
        ("int8", {}, ("INT8", "INT8", "INT8")),
        ({"transformer": "Q8_0"}, {}, ("Q8_0", "FP8", "FP8")),
        ({"default": "fp8", "text_encoder": None}, {}, ("FP8", "FP8", "FP8")),
        (None, {"device_map": "auto"}, ("FP8", "FP8", "FP8")),
    ],
    ids=["fp8", "int8", "one component", "one left alone", "only placed"],
)
def test_ideogram_s_official_folder_draws_what_its_values_do(ideogram, spec, placing, kept, device, monkeypatch):
    def output(pipe):
        call = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": 16, "output_type": "pt"}
        noise = torch.Generator().manual_seed(0)
        return pipe("a red fox", guidance_schedule=[3.0, 3.0], generator=noise, **call).images.cpu()

    folder, twin = ideogram
    monkeypatch.setattr(f"{type(twin).__module__}.QWEN3_VL_ACTIVATION_LAYERS", (0, 1))
    options = placing or {"quantization_config": pipeline_config(spec)}
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32, **options)
    assert relative_error(output(pipe if placing else pipe.to(device)), output(twin)) < 0.03
    for name, format in zip(("transformer", "unconditional_transformer", "text_encoder"), kept, strict=True):
        model = getattr(pipe, name)
        assert set(formats(model).values()) == {format}
        if format == "FP8":
            assert_same(Layout()(model.dequantize().cpu()), Layout()(getattr(twin, name)))


CALL = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": 24, "guidance_schedule": [3.0, 3.0]}
FLAGS = ["--dtype", "float32", "--height", "32", "--width", "32", "--steps", "2"]
FLAGS += ["--set", "max_sequence_length=24", "--set", "guidance_schedule=[3.0, 3.0]"]


@pytest.fixture
def official(ideogram, monkeypatch, tmp_path):
    monkeypatch.setattr(f"{type(ideogram[1]).__module__}.QWEN3_VL_ACTIVATION_LAYERS", (0, 1))
    monkeypatch.chdir(tmp_path)
    return ideogram


def twin_s_picture(twin):
    return twin("a fox", generator=torch.Generator().manual_seed(0), **CALL).images[0]


def distance(picture, other):
    return (torch.tensor(list(picture.tobytes())) - torch.tensor(list(other.tobytes()))).abs().float().mean()


def test_ideogram_is_read_right_with_no_setting_and_no_placement(official):
    folder, twin = official
    assert main(["generate", str(folder), "--prompt", "a fox", "--offload", "model", *FLAGS]) == 0
    assert distance(Image.open("picture.png"), twin_s_picture(twin)) < 2


def test_ideogram_is_compared_with_its_published_values(official):
    folder, twin = official
    result = compare(folder, "Q4_0", "a fox", dtype=torch.float32, device="cpu", local_files_only=True, **CALL)
    assert result.to_dict()["baseline"]["label"] == "as published"
    assert distance(result._baseline.frames[0][0], twin_s_picture(twin)) < 0.01
    assert result.to_dict()["runs"][0]["scores"][0]["psnr"] < 60


@pytest.mark.parametrize("flags", [("int8", "--out", "o.safetensors"), ("Q8_0", "--out", "o.gguf", "--calibrate", "p")])
def test_ideogram_is_exported_with_a_lora(official, flags, tmp_path):
    (folder, twin), name = official, "layers.0.attention.to_v"
    weight = twin.transformer.get_submodule(name).weight
    down, up = torch.randn(2, weight.shape[1]) / 4, torch.randn(len(weight), 2) / 4
    lora = {f"transformer.{name}.lora_A.weight": down, f"transformer.{name}.lora_B.weight": up}
    write_safetensors(tmp_path / "lora.safetensors", lora)
    (tmp_path / "p").write_text("a fox")
    call = FLAGS if "--calibrate" in flags else []
    assert main(["quantize", str(folder), "--lora", "lora.safetensors", "--quantization", *flags, *call]) == 0
    found = load_pipeline(folder, flags[2], dtype=torch.float32).transformer.dequantize().get_submodule(name).weight
    assert relative_error(found, weight + up @ down) < 0.02 < relative_error(found, weight)


def test_what_diffusers_alone_made_of_ideogram_is_refused_with_the_remedy(official):
    pipe = diffusers.DiffusionPipeline.from_pretrained(official[0], dtype=torch.float32)
    for call in (
        lambda: quantize(pipe, "fp8"),
        lambda: fit(pipe),
        lambda: export_gguf(pipe, "o.gguf", quant_type="Q8_0"),
        lambda: calibrate(pipe, quant_type="Q8_0"),
        lambda: compare(pipe, "int8", "a fox"),
    ):
        with pytest.raises(ValueError, match=r"loaded without some of its weights.* quantization_config"):
            call()


@pytest.fixture(scope="module")
def anima(tmp_path_factory):
    """The base's folder, and the parts of a fine-tune that changed the conditioner too."""
    folder = tmp_path_factory.mktemp("anima")
    parts = {
        "transformer": small("CosmosTransformer3DModel", **r.ANIMA_SIZES, concat_padding_mask=False)
    }  # Needs no torchvision.
    parts["text_conditioner"] = small("AnimaTextConditioner", **r.CONDITIONER_SIZES | {"target_vocab_size": 512})
    parts["text_encoder"] = small("Qwen3Model", **r.DECODER | {"vocab_size": 512})
    parts |= {"vae": build_pipeline("qwen_image").vae, "tokenizer": tokenizer(), "t5_tokenizer": tokenizer()}
    twin = diffusers.AnimaAutoBlocks().init_pipeline()
    twin.update_components(**parts, scheduler=diffusers.FlowMatchEulerDiscreteScheduler())
    twin.save_pretrained(str(folder), overwrite_modular_index=True)
    twin.text_conditioner.out_proj.weight.neg_()
    stored, _, values = packed(r.ANIMA(twin.transformer), "FP8", "blocks")
    take_values(twin.transformer, r.ANIMA, values)
    return folder, twin, write_safetensors(folder / "tuned.safetensors", stored | r.CONDITIONER(twin.text_conditioner))


@pytest.mark.parametrize(
    ("others", "method"),
    [({}, None), ({"text_conditioner": None}, None), ({"text_conditioner": "int8"}, "omni_int8")],
    ids=["unnamed", "left alone", "quantized"],
)
def test_anima_s_conditioner_comes_from_the_transformer_s_file(anima, others, method, device):
    def output(pipe):
        call = {"height": 32, "width": 32, "num_inference_steps": 2, "max_sequence_length": 16, "output_type": "pt"}
        return pipe(prompt="a red fox", generator=torch.Generator().manual_seed(0), output="latents", **call).cpu()

    folder, twin, file = anima
    pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
    pipe.load_components(dtype=torch.float32, quantization_config=pipeline_config({"transformer": file} | others))
    assert report(pipe).components["text_conditioner"].method == method
    assert relative_error(output(pipe.to(device)), output(twin)) < 0.03
    found = Layout()((pipe.text_conditioner.dequantize() if method else pipe.text_conditioner).cpu())
    torch.testing.assert_close(found, Layout()(twin.text_conditioner), rtol=0, atol=4e-3 if method else 0)


@pytest.mark.parametrize("first", ["transformer", "text_conditioner"])
def test_so_it_does_when_components_load_one_by_one(anima, first):
    folder, twin, file = anima
    settings = {"dtype": torch.float32, "quantization_config": pipeline_config({"transformer": file})}
    pipe = diffusers.ModularPipeline.from_pretrained(str(folder))
    pipe.load_components([first], **settings)
    pipe.load_components()
    assert_same(Layout()(pipe.text_conditioner), Layout()(twin.text_conditioner))


def conditioner_in(folder, file):
    return Layout()(load_pipeline(folder, str(file), dtype=torch.float32).text_conditioner)


@pytest.mark.filterwarnings("ignore:The file keeps the diffusers names")
@pytest.mark.parametrize(("spec", "name"), [("int8", "o.safetensors"), ("Q8_0", "o.gguf")])
def test_an_exported_anima_keeps_its_conditioner(anima, spec, name, tmp_path, capsys):
    (folder, twin, _), out = anima, tmp_path / name
    tensors = r.ANIMA(twin.transformer) | r.CONDITIONER(twin.text_conditioner)
    file = write_safetensors(tmp_path / "tuned.safetensors", tensors)
    assert main(["quantize", str(file), "--base", str(folder), "--quantization", spec, "--out", str(out)]) == 0
    assert "supplies" in (note := capsys.readouterr().err) and "text_conditioner" not in note
    assert_same(conditioner_in(folder, out), Layout()(twin.text_conditioner))


@pytest.mark.filterwarnings("ignore:The file keeps the diffusers names")
@pytest.mark.parametrize("source", ["loaded", "folder", "quantized", "saved quantized"])
def test_the_conditioner_is_exported_from_wherever_the_pipeline_has_it(anima, source, tmp_path):
    folder, twin, _ = anima
    pipe, quant_type = load_pipeline(folder, dtype=torch.float32), None if "quantized" in source else "Q8_0"
    pipe.text_conditioner.load_state_dict(twin.text_conditioner.state_dict())
    if quant_type is None:
        quantize(pipe, {"transformer": "Q8_0", "text_conditioner": "int8"})
    pipe.save_pretrained(str(tmp_path / "tuned"), overwrite_modular_index=True)
    given = pipe if source in ("loaded", "quantized") else tmp_path / "tuned"
    found = conditioner_in(folder, export_gguf(given, tmp_path / "o.gguf", quant_type=quant_type))
    assert_same(found, Layout()(pipe.text_conditioner if quant_type else pipe.text_conditioner.dequantize()))


@pytest.mark.filterwarnings("ignore:The file keeps the diffusers names")
def test_an_exported_anima_keeps_the_blocks_that_a_fine_tune_added(anima, tmp_path):
    folder, twin, _ = anima
    deep = small("CosmosTransformer3DModel", **r.ANIMA_SIZES | {"num_layers": 29}, concat_padding_mask=False)
    file = write_safetensors(tmp_path / "deep.safetensors", r.ANIMA(deep) | r.CONDITIONER(twin.text_conditioner))
    out = str(tmp_path / "o.gguf")
    assert main(["quantize", str(file), "--base", str(folder), "--quantization", "Q8_0", "--out", out]) == 0
    assert len(load_pipeline(folder, out).transformer.transformer_blocks) == 29
