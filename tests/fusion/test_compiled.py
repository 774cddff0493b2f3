"""Blocks that have no fused forward. Without a GPU, Dynamo traces them and its graph runs as it is."""

import copy
import pickle

import diffusers
import pytest
import torch
from peft import LoraConfig

from diffusers_omni_quant import INT8Config, quantize, report
from diffusers_omni_quant.fusion import attention, block_forwards, compiled, compiler
from diffusers_omni_quant.fusion.forward import warn_once
from examples.benchmarks.random_calls import Sizes, call_for
from tests.support.exact import relative_error
from tests.support.models import ENCODERS


def anima():
    sizes = {"num_attention_heads": 2, "num_layers": 3, "text_embed_dim": 64, "adaln_lora_dim": 32, "mlp_ratio": 1}
    return diffusers.CosmosTransformer3DModel(**sizes, extra_pos_embed_type=None, concat_padding_mask=False)


def unet():
    return diffusers.UNet2DConditionModel(
        block_out_channels=(64, 64),
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        transformer_layers_per_block=(1, 2),
        attention_head_dim=1,
        cross_attention_dim=64,
    )


@pytest.fixture(autouse=True)
def compilations(monkeypatch, fast_paths):
    """The graphs that were compiled."""
    graphs, lower = [], compiler.lower if torch.cuda.is_available() else lambda graph, inputs: graph.forward
    monkeypatch.setattr(compiler, "lower", lambda graph, inputs: graphs.append(graph) or lower(graph, inputs))
    monkeypatch.setattr(compiled, "device_obstacle", lambda device: None)
    monkeypatch.setattr("diffusers_omni_quant.fusion.blocks.FEWEST_BYTES", 0)
    compiler.program_for.cache_clear()
    warn_once.cache_clear()
    with torch.no_grad():
        yield graphs


def pair(make, device, **options):
    """The model with its blocks compiled, and without."""
    dense = make().to(device).eval()
    return quantize(copy.deepcopy(dense), INT8Config(**options)), quantize(dense, INT8Config(fused=False))


def run(model, grid=6, text=20, **extra):
    torch.manual_seed(1)
    return model(**call_for(model, Sizes(1, grid, text, 1, model.device, torch.float32)), **extra)[0]


def blocks(model):
    return {(block.compiled or block.fused, block.note) for block in report(model).components["model"].blocks}


def test_one_compile_serves_every_block_size_and_copy(device, compilations, caplog):
    model, stock = pair(anima, device)
    settings = torch._dynamo.config.get_config_copy()
    for grid, text in [(6, 20), (8, 20), (5, 33), (8, 64), (6, 7), (16, 256)]:
        assert relative_error(run(model, grid, text), run(stock, grid, text)) < 0.01
    assert torch.equal(run(pickle.loads(pickle.dumps(model))), run(model))
    assert len(compilations) == 1
    assert blocks(model) == {(True, "")}
    assert caplog.text.count("Compiling CosmosTransformerBlock") == 1
    assert torch._dynamo.config.get_config_copy() == settings


@pytest.mark.slow
def test_a_unet_s_blocks_are_found_inside_its_stages(device, compilations):
    model, stock = pair(unet, device)
    assert relative_error(run(model, 4), run(stock, 4)) < 0.01
    found = report(model).components["model"].blocks
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    assert {each.name for each in found if each.compiled} == {n for n in kinds if kinds[n] == "BasicTransformerBlock"}
    assert len(compilations) == 1  # The first block of each stack gets a transposed view.
    assert {each.name for each in found if each.fused} > {name for name in kinds if kinds[name] == "ResnetBlock2D"}
    assert blocks(model) == {(True, "")}


@pytest.mark.slow
def test_another_scale_or_adapter_of_the_same_shape_compiles_nothing(device, compilations):
    model, stock = pair(anima, device)
    targets = ["to_q", "net.2", "linear_2"]  # The last is too narrow to be quantized.
    for each in (model, stock):
        torch.manual_seed(0)
        each.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    results = []
    for scale in (1.0, 0.3, -2):
        for each in (model, stock):
            each.set_adapters("default", scale)
        results.append(run(stock))
        assert relative_error(run(model), results[-1]) < 0.02
    assert relative_error(results[0], results[2]) > 0.05
    for each in (model, stock):
        torch.manual_seed(2)
        each.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False), "other")
    assert relative_error(run(model), run(stock)) < 0.02 < relative_error(run(stock), results[0])
    assert (len(compilations), blocks(model)) == (1, {(True, "")})
    assert model.transformer_blocks[0].attn1.to_q.scaling == stock.transformer_blocks[0].attn1.to_q.scaling


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dora", "joined"])
def test_other_adapters_take_any_scale_too(kind, device, compilations):
    model, stock = pair(unet, device)
    for each in (model, stock):
        torch.manual_seed(0)
        each.add_adapter(LoraConfig(r=4, target_modules=["to_v"], init_lora_weights=False, use_dora=kind == "dora"))
        if kind == "joined":
            each.fuse_qkv_projections()
    for scale in (1.0, 5):
        for each in (model, stock):
            each.set_adapters("default", scale)
        assert relative_error(run(model, 4), run(stock, 4)) < 0.01
        assert (len(compilations), blocks(model)) == (1, {(True, "")})


@pytest.mark.parametrize(
    ("lower", "why"),
    [
        (lambda graph, inputs: 1 / 0, "BackendCompilerFailed"),
        (lambda graph, inputs: lambda *args: [2 * each for each in graph(*args)], "differs"),
    ],
    ids=["raises", "wrong"],
)
@pytest.mark.slow
def test_a_failure_gives_the_stock_result_and_one_warning(device, monkeypatch, lower, why):
    monkeypatch.setattr(compiler, "lower", lower)
    model, stock = pair(anima, device)
    with pytest.warns(UserWarning, match=f"uncompiled.*{why}") as warned:
        results = run(model), run(model)
    assert sum("uncompiled" in str(each.message) for each in warned) == 1
    assert all(torch.equal(result, run(stock)) for result in results)
    ((is_compiled, note),) = blocks(model)
    assert not is_compiled
    assert why in note


def test_hooks_and_gradients_take_the_stock_forward(device, compilations):
    model, stock = pair(anima, device)
    seen = []
    hooks = [block.ff.register_forward_hook(lambda *args: seen.append(1)) for block in model.transformer_blocks]
    assert torch.equal(run(model), run(stock))
    assert (len(seen), blocks(model)) == (3, {(False, "hooks on inner modules")})
    for hook in hooks:
        hook.remove()
    with torch.enable_grad():
        assert run(model).requires_grad
    assert blocks(model) == {(False, "gradients are enabled")}
    assert not compilations


@pytest.mark.slow
def test_the_user_s_own_compile_takes_over(device, compilations):
    model, stock = pair(unet, device)
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert relative_error(run(model, 4), run(stock, 4)) < 0.01
    assert not compilations


@pytest.mark.slow
def test_a_controlnet_s_residual_and_a_bad_call(device):
    model, stock = pair(anima, device)
    residuals = list(torch.randn(3, 1, 36, 256, device=device))
    for each in (model, stock):
        each.register_to_config(controlnet_block_every_n=2)
    results = (run(each, block_controlnet_hidden_states=residuals) for each in (model, stock))
    assert relative_error(*results) < 0.01
    with pytest.raises(RuntimeError, match="must match"):
        run(model, block_controlnet_hidden_states=[each[:, :5] for each in residuals])
    assert blocks(model) == {(True, "")}


@pytest.mark.slow
def test_8_bit_attention_reaches_long_sequences(device, monkeypatch):
    monkeypatch.setattr(attention, "FEWEST_TOKENS", 200)
    model, stock = pair(anima, device, attention="int8")
    assert relative_error(run(model, 16), run(stock, 16)) < 0.02
    assert blocks(model) == {(True, "8-bit attention; the stock attention where there are under 200 queries or keys")}
    run(model, 8)
    assert blocks(model) == {(True, "the stock attention where there are under 200 queries or keys")}


def test_a_toy_is_not_worth_a_compile(device, monkeypatch, compilations):
    monkeypatch.setattr("diffusers_omni_quant.fusion.blocks.FEWEST_BYTES", 2**26)
    model, stock = pair(anima, device)
    assert torch.equal(run(model), run(stock))
    assert (compilations, blocks(model)) == ([], {(False, "too little to gain from a compile")})


def test_an_encoder_s_blocks_are_found_and_not_compiled(device):
    model = quantize(ENCODERS["t5"]().to(device).eval(), INT8Config())
    assert {type(forward) for forward in block_forwards(model).values()} == {compiled.StockForward}
    assert list(block_forwards(model)) == [f"encoder.block.{index}" for index in range(len(model.encoder.block))]
