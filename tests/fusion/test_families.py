"""Each block of the newer families, on the arguments that its model gives it, against the stock forward."""

import functools

import pytest
import torch
from peft import LoraConfig
from torch.utils._pytree import tree_leaves, tree_map_only

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, report
from diffusers_omni_quant.fusion import FUSIONS, fused_blocks, guard
from tests.fusion import families
from tests.fusion.test_blocks import BLOCKS
from tests.support.models import build, relative_error

pytestmark = pytest.mark.usefixtures("fast_paths")
every_case = pytest.mark.parametrize("case", families.CASES)
EXACT = functools.partial(FP8Config, activation_scheme="none")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(case):
        model, folder = families.build(case), tmp_path_factory.mktemp("model")
        model.save_pretrained(folder)
        return type(model), folder

    return save


@pytest.fixture
def load(saved, device):
    def load(case, config, dtype=torch.float32):
        model_class, folder = saved(case)
        return model_class.from_pretrained(folder, dtype=dtype, quantization_config=config).to(device)

    return load


def block_calls(model, call):
    """Each fused block's name, arguments and outputs in one pass."""
    calls = []
    for name, fused in fused_blocks(model).items():
        fused.owner.module.register_forward_hook(
            lambda _, args, kwargs, out, name=name: calls.append((name, args, kwargs, tensors(out))), with_kwargs=True
        )
    model(**call)
    assert calls and all(block.fused for block in blocks(model))
    return list(calls)


def tensors(output):
    return [leaf for leaf in tree_leaves(output) if leaf is not None]


def blocks(model):
    return report(model).components["model"].blocks


def assert_same_blocks(model, call):
    for name, args, kwargs, outputs in block_calls(model, call):
        block = model.get_submodule(name)
        for actual, expected in zip(outputs, tensors(type(block).forward(block, *args, **kwargs)), strict=True):
            assert relative_error(actual, expected) < 1e-5, name


@every_case
def test_each_block_computes_what_the_stock_one_does(load, device, case):
    model = load(case, EXACT())
    assert_same_blocks(model, families.call(case, model, device))


@every_case
def test_an_adapter_on_every_layer_counts(load, device, case):
    model = load(case, EXACT())
    inside = tuple(f"{name}." for name in fused_blocks(model))
    layers = [n for n, module in model.named_modules() if isinstance(module, torch.nn.Linear) and n.startswith(inside)]
    model.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=layers, init_lora_weights=False))
    assert_same_blocks(model, families.call(case, model, device))


@every_case
@pytest.mark.parametrize("product", ["int8", "fp8"])
def test_as_close_to_float32_as_the_unfused_block(load, device, case, product):
    turn = (list(families.CASES).index(case) + (product == "fp8")) % 2
    own = {"int8": INT8Config, "fp8": FP8Config}[product]()
    dtype, config = (torch.float16, GGUFConfig(quant_type="Q8_0", compute=product)) if turn else (torch.bfloat16, own)
    model, dense = load(case, config, dtype), load(case, None)
    for name, args, kwargs, outputs in block_calls(model, families.call(case, model, device, dtype)):
        block = model.get_submodule(name)
        unfused = tensors(type(block).forward(block, *args, **kwargs))
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == dtype else x, (args, kwargs))
        for ours, stock, exact in zip(
            outputs, unfused, tensors(dense.get_submodule(name)(*args, **kwargs)), strict=True
        ):
            assert ours.dtype == stock.dtype
            assert relative_error(ours, exact) <= 1.1 * relative_error(stock, exact) < 0.2, name


@pytest.mark.parametrize("is_known", [True, False], ids=["known release", "new release"])
def test_qwen_image21_fills_and_reads_its_cache(load, device, monkeypatch, is_known):
    if not is_known:
        monkeypatch.setattr(guard, "fingerprint", lambda *_: "unknown")
    model, stock = load("qwen_image21", EXACT()), load("qwen_image21", EXACT(fused=False))
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    call, caches = families.call("qwen_image21", model, device), [QwenImage21KVCache(2) for _ in range(2)]
    for mode in ("extract", "cached", "cached"):
        call["timestep"] = call["timestep"] / 2
        actual, expected = (
            m(**call, kv_cache=c, kv_cache_mode=mode)[0] for m, c in zip((model, stock), caches, strict=True)
        )
        assert relative_error(actual, expected) < 1e-5
        assert all(block.fused for block in blocks(model))


def test_ltx2_s_guidance_passes(load, device):
    model, stock = load("ltx2.3", EXACT()), load("ltx2.3", EXACT(fused=False))
    call = families.call("ltx2.3", model, device) | {"isolate_modalities": True, "spatio_temporal_guidance_blocks": [1]}
    assert all(relative_error(*pair) < 1e-5 for pair in zip(model(**call), stock(**call), strict=True))
    assert [block.note for block in blocks(model)] == ["", "spatio-temporal guidance perturbs it"]


@pytest.mark.slow
@pytest.mark.parametrize("case", ["flux1", "flux3", "krea2", "wan", "minimax_h3", "ltx2.3"])
def test_a_block_compiles_into_one_graph(load, device, case):
    model = load(case, INT8Config())
    name, args, kwargs, outputs = block_calls(model, families.call(case, model, device))[-1]
    compiled = torch.compile(model.get_submodule(name).forward, fullgraph=True, backend="eager")
    assert max(relative_error(*pair) for pair in zip(tensors(compiled(*args, **kwargs)), outputs, strict=True)) < 1e-3


def test_every_fusion_is_tested():
    tested = {type(build(family).get_submodule(path)).__name__ for family, path in BLOCKS.values()}
    tested |= {type(module).__name__ for case in families.CASES for module in families.build(case).modules()}
    assert FUSIONS.keys() <= tested
