"""Pipelines in which a file or a folder decides more than the settings name."""

import json

import diffusers
import pytest
import torch

from diffusers_omni_quant import pipeline_config, report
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
