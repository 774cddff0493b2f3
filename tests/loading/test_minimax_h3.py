"""MiniMax-H3's pruned transformer and its `nvfp4_awq` encoder, beside dense models that compute the same."""

import copy
import pickle

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from diffusers_omni_quant import GGUFConfig, INT8Config, export_gguf, fit, report
from diffusers_omni_quant.export import export_safetensors
from diffusers_omni_quant.placement.budget import least_room
from diffusers_omni_quant.placement.footprint import footprint_of
from tests.support import recorded as r
from tests.support import simulated_gpu
from tests.support.exact import relative_error
from tests.support.published import config_only, formats, write_safetensors
from tests.support.recorded import Layout, packed, small

KIND = "MiniMaxH3Transformer3DModel"


def run(model, timestep=(0.31, 1.0)):
    torch.manual_seed(1)
    tags, (video, text, audio) = torch.tensor([0] * 4 + [1] * 3 + [2] * 2), torch.arange(9).split([4, 3, 2])
    inputs = [torch.randn(1, 4, 96), torch.randn(1, 2, 32), torch.randn(1, 3, 64), torch.tensor(timestep), tags // 2]
    inputs += [tags, torch.randint(9, (9, 3)), video, audio, text]
    with torch.no_grad():
        return model(*(tensor.to(model.device) for tensor in inputs))[0].cpu()


@pytest.fixture
def twin():
    """The stock model with a time embedding of 8 numbers, of which a table can be made."""
    model = small(KIND, **r.H3_SIZES | {"time_embed_dim": 8})
    for layer in (model.time_embedder.linear_1, model.time_embedder.linear_2):
        layer.weight *= 4  # So that the timestep matters, and a SiLU too many shows.
    return model


@pytest.fixture
def load(twin, tmp_path):
    table = torch.nn.functional.silu(twin.time_embedder(twin.time_proj(torch.linspace(0, 1, 1025))))
    tensors = r.H3._replace(lacks="time_embedder")(twin) | {"adaln_t_table": table}
    path = write_safetensors(tmp_path / "pruned.safetensors", packed(tensors, "INT8_R64", "^blocks")[0])
    base = config_only(small(KIND, **r.H3_SIZES), tmp_path / "base")
    return lambda **options: type(twin).from_pretrained(base, quantization_config=INT8Config(weights=path), **options)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 0.005), (torch.bfloat16, 0.02)])
def test_the_pruned_model_runs_fused_and_computes_what_its_table_says(twin, load, fast_paths, device, dtype, bound):
    model = load(dtype=dtype).to(device)
    assert relative_error(run(twin, (0.6, 0.1)), run(twin)) > 5 * bound
    for timestep in ((0.31, 1.0), (0.0, 0.7003)):
        assert relative_error(run(model, timestep), run(twin, timestep)) < bound
    assert model.time_embedder.table.dtype == torch.float32
    assert [block.fused for block in report(model).components["model"].blocks] == [True, True]
    table = model.time_embedder.table.clone()
    assert torch.equal(model.to(torch.bfloat16).time_embedder.table, table)
    assert relative_error(run(model), run(twin)) < 0.02


def test_it_saves_streams_and_exports(load, fast_paths, tmp_path):
    model = load()
    expected = run(model)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(run(type(model).from_pretrained(tmp_path / "saved")), expected)
    assert torch.equal(run(pickle.loads(pickle.dumps(model))), expected)
    with simulated_gpu():
        streamed = load()
        footprint = footprint_of("model", streamed)
        fit(streamed, max_memory={0: least_room({"model": footprint}, "model")})
        assert torch.equal(run(streamed), expected)
        assert report(streamed).components["model"].streamed_bytes

    model.dequantize().save_pretrained(tmp_path / "dense")
    assert "diffusers_omni_quant" in (tmp_path / "dense/config.json").read_text()
    assert torch.equal(run(type(model).from_pretrained(tmp_path / "dense")), run(model))
    config = GGUFConfig(export_gguf(tmp_path / "dense", tmp_path / "out.gguf", quant_type="Q8_0"))
    assert (
        relative_error(run(type(model).from_pretrained(tmp_path / "base", quantization_config=config)), expected)
        < 0.005
    )
    (file,) = export_safetensors(tmp_path / "dense", tmp_path / "out.safetensors", "int8", overwrite=False)
    again = type(model).from_pretrained(tmp_path / "base", quantization_config=INT8Config(weights=file))
    assert "adaln_t_table" in load_file(file) and relative_error(run(again), expected) < 0.005


def adapter(**shapes):
    torch.manual_seed(2)
    return {
        f"diffusion_model.{name}.{part}.weight": torch.randn(shape) / 4
        for name, (rows, columns) in shapes.items()
        for part, shape in (("lora_A", (2, columns)), ("lora_B", (rows, 2)))
    }


def with_adapter(model, state):
    model.load_lora_adapter(diffusers.loaders.MiniMaxH3LoraLoaderMixin.lora_state_dict(state))
    return model


@pytest.mark.skipif(not hasattr(diffusers.loaders, "MiniMaxH3LoraLoaderMixin"), reason="needs a newer diffusers")
def test_an_adapter_loads_unless_it_needs_the_time_embedder(twin, load):
    model, shared = load(), {"blocks.0.mlp.fc2": (128, 128)}
    before = run(model)
    for name, shape, key in (
        ("time_embedder.proj_out", (64, 64), r"time_embedder\.linear_2"),
        ("blocks.1.adaln_proj.linear", (18 * 128, 64), r"transformer_blocks\.1\.adaln_proj"),
    ):
        with pytest.raises(ValueError, match=f"{key}.* was trained on MiniMax-H3 with its time embedder"):
            with_adapter(model, adapter(**shared, **{name: shape}))
        assert torch.equal(run(model), before)
    own = adapter(**shared, **{"blocks.1.adaln_proj.linear": (18 * 128, 8), "final_layer.adaln_proj.linear": (256, 8)})
    expected = run(with_adapter(twin, own))
    assert relative_error(run(with_adapter(model, own)), expected) < 0.005 < relative_error(before, expected) / 10


@pytest.fixture
def awq(tmp_path):
    """The file has two of three layers, no head, and its token table in INT8."""
    sizes = r.QWEN3_VL | {"text_config": r.QWEN3_VL["text_config"] | {"num_hidden_layers": 3}}
    dense = small("Qwen3VLForConditionalGeneration", **sizes)
    layout = Layout(
        {r"^model\.language_model": "model", r"^model\.visual": "visual"}, lacks=r"layers\.2|^model.norm|lm_h"
    )
    stored, _, values = packed(layout(dense), "NVFP4_SCALED", "layers")
    table, _, rows = packed({"model.embed_tokens.weight": values["model.embed_tokens.weight"]}, "INT8_R1", "")
    stored, values = stored | table, values | rows
    for name in [name for name in values if name.endswith(("o_proj.weight", "down_proj.weight"))]:
        factors = (torch.rand(values[name].shape[1]) * 3 + 0.1).bfloat16()
        stored[name.replace("weight", "pre_quant_scale")], values[name] = factors, values[name] * factors
    state = {
        f"model.{n}" if "visual" in n else n.replace("model", "model.language_model"): t for n, t in values.items()
    }
    assert not dense.load_state_dict(state, strict=False).unexpected_keys
    path, base = write_safetensors(tmp_path / "awq.safetensors", stored), config_only(dense, tmp_path / "base")
    return dense, lambda **options: type(dense).from_pretrained(
        base, quantization_config=INT8Config(weights=path, **options)
    )


@torch.no_grad()
def states(model):
    return (
        model(input_ids=torch.arange(20, device=model.device)[None], output_hidden_states=True).hidden_states[2].cpu()
    )


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({}, 0.03),
        ({"activation_scheme": "none"}, 1e-3),
        ({"activation_scheme": "none", "modules_to_not_convert": ["o_proj"]}, 1e-3),
    ],
)
def test_the_awq_encoder_scales_its_inputs(awq, fast_paths, device, tmp_path, options, bound):
    dense, load = awq
    model = load(**options).to(device)
    assert {"NVFP4_AWQ", "NVFP4_SCALED", "INT8_R1"} == set(formats(model).values())
    found = states(model)
    assert relative_error(found, states(dense)) < bound
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(states(type(dense).from_pretrained(tmp_path / "saved").to(device)), found)
    state = model.cpu().dequantize().state_dict()
    r.assert_same(state, {name: dense.state_dict()[name] for name in state})


def test_a_scaled_layer_passes_gradients_and_leaves_an_adapter_s_input_alone(awq, fast_paths):
    peft = pytest.importorskip("peft")
    results, x = [], torch.randn(5, 128)
    for model in (awq[0], awq[1](activation_scheme="none")):
        torch.manual_seed(0)
        mlp = copy.deepcopy(model.model.language_model.layers[0].mlp)
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False), mlp)
        out = mlp.down_proj(given := x.clone().requires_grad_())
        results.append((out, *torch.autograd.grad(out.square().sum(), given)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
