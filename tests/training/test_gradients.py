"""Adapters' gradients through fused blocks and the INT8 backward product, against stock blocks and a dense backward."""

import functools

import pytest
import torch
from peft import LoraConfig

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, quantize, report
from diffusers_omni_quant.fusion import fused_blocks, replay
from diffusers_omni_quant.kernels.int8_gemm import int8_gemm
from diffusers_omni_quant.kernels.transposing import transposed_operand
from tests.support import models
from tests.support.models import relative_error
from tests.training.support import CASES, adapted, cosine, dense_backward, gradients, loss_of, trained

pytestmark = pytest.mark.usefixtures("fast_paths")
EXACT = functools.partial(FP8Config, activation_scheme="none")
CONFIGS = {
    "fp8": FP8Config,
    "Q4_K in int8": functools.partial(GGUFConfig, quant_type="Q4_K", compute="int8"),
    "Q8_0 in fp8": functools.partial(GGUFConfig, quant_type="Q8_0", compute="fp8"),
}


def notes(model):
    return {block.note for block in report(model).components["model"].blocks if not block.fused}


def stock_gradients(model, case, device, **options):
    with pytest.MonkeyPatch.context() as patch, dense_backward():
        for forward in fused_blocks(model).values():
            patch.setattr(forward, "fixed_obstacle", "the test's")
        return gradients(model, case, device, **options)


def assert_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, each in expected.items():
        assert relative_error(actual[name], each) < tolerance if each.any() else not actual[name].any(), name


def count_calls(monkeypatch, owner, method="run"):
    calls, run = [], getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: calls.append(arguments) or run(*arguments))
    return calls


@pytest.mark.parametrize("case", CASES)
def test_unrounded_blocks_give_the_stock_gradients(device, case):
    model = adapted(case, EXACT(), device)
    actual = gradients(model, case, device)
    assert not notes(model)
    assert_close(actual, stock_gradients(model, case, device), 1e-3)


@pytest.mark.parametrize("case", ["flux2", "qwen_image", "z_image", "flux1", "flux3", "krea2", "qwen_image21", "wan"])
def test_int8_gradients_are_near_the_dense_backward_s(device, case):
    model = adapted(case, INT8Config(), device)
    actual, expected = gradients(model, case, device), stock_gradients(model, case, device)
    assert cosine(actual, expected) > 0.9995
    assert_close(actual, expected, 0.15)


@pytest.mark.parametrize("config", CONFIGS)
def test_each_format_has_its_backward_product_in_int8(device, config, monkeypatch):
    model, calls = adapted("flux2", CONFIGS[config](), device), count_calls(monkeypatch, transposed_operand)
    actual = gradients(model, "flux2", device)
    assert len(calls) > 20 and cosine(actual, stock_gradients(model, "flux2", device)) > 0.998


def test_stock_blocks_have_it_too(device, monkeypatch):
    model, calls = adapted("flux2", INT8Config(fused=False), device), count_calls(monkeypatch, transposed_operand)
    actual = gradients(model, "flux2", device)
    assert len(calls) > 20 and cosine(actual, stock_gradients(model, "flux2", device)) > 0.9995


@pytest.mark.parametrize("case", ["flux2", "qwen_image21", "minimax_h3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_autocast_with_and_without_checkpointing(device, case, dtype):
    model, options = adapted(case, INT8Config(), device, dtype), {"dtype": dtype, "autocast": torch.bfloat16}
    plain = gradients(model, case, device, **options)
    model.enable_gradient_checkpointing()
    recomputed = gradients(model, case, device, **options)
    assert not notes(model) and {each.dtype for each in plain.values()} == {torch.float32}
    assert_close(recomputed, plain, 1e-9 if device.type == "cpu" else 0.1)  # Attention's backward has no fixed order.
    assert cosine(plain, stock_gradients(model, case, device, **options)) > 0.999


def test_a_recomputation_leaves_out_a_block_s_last_product(device, monkeypatch):
    model = adapted("flux2", INT8Config(), device)
    model.enable_gradient_checkpointing()
    monkeypatch.setattr(replay, "stream_for", lambda tensors: None)
    loss, calls = loss_of(model, "flux2", device), count_calls(monkeypatch, int8_gemm)
    loss.backward()
    block, read = model.single_transformer_blocks[1].attn, {arguments[2].data_ptr() for arguments in calls}
    assert block.to_qkv_mlp_proj.base_layer.qweight.data_ptr() in read
    assert block.to_out.base_layer.qweight.data_ptr() not in read


def test_tiny_and_zero_gradients(device):
    model = adapted("flux2", INT8Config(), device)
    usual, tiny = (gradients(model, "flux2", device, factor=factor) for factor in (1, 2.0**-60))
    assert cosine({name: each * 2.0**60 for name, each in tiny.items()}, usual) > 0.9999
    assert not any(each.any() for each in gradients(model, "flux2", device, factor=0).values())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_float16_loss_scaling_sees_an_overflow_and_recovers(device):
    model = adapted("flux2", INT8Config(), device, torch.float16)
    options = {"dtype": torch.float16, "autocast": torch.float16}
    assert not all(each.isfinite().all() for each in gradients(model, "flux2", device, **options, factor=2e8).values())
    scaled = gradients(model, "flux2", device, **options, factor=2.0**12)
    assert cosine(scaled, stock_gradients(model, "flux2", device, **options, factor=2.0**12)) > 0.999


def test_a_trained_adapter_beside_a_frozen_and_a_fused_one(device):
    model = adapted("flux2", INT8Config(), device)
    model.fuse_lora()
    model.unload_lora()
    for name, rank in (("frozen", 3), ("trained", 5)):
        config = LoraConfig(r=rank, lora_alpha=1, target_modules=["to_q", "to_out.0"], init_lora_weights=False)
        model.add_adapter(config, name)
    model.set_adapters(["frozen", "trained"], [0.5, 2.0])
    for name, parameter in trained(model).items():
        parameter.requires_grad_("trained" in name)
    actual = gradients(model, "flux2", device)
    assert len(actual) == 8 and not notes(model)
    assert_close(actual, stock_gradients(model, "flux2", device), 0.05)


def test_biases_and_tables_that_are_trained_get_their_gradients(device):
    model = adapted("wan", INT8Config(), device)
    for name, parameter in model.blocks.named_parameters():
        if name.endswith(("to_v.base_layer.bias", "norm2.bias", "scale_shift_table")):
            parameter.requires_grad_()
    actual = gradients(model, "wan", device)
    assert not notes(model)
    assert_close(actual, stock_gradients(model, "wan", device), 0.1)


@pytest.mark.parametrize(
    ("lora", "reason"),
    [({}, "a norm's weight needs a gradient"), ({"lora_dropout": 1e-9}, "an adapter is more than a low-rank product")],
)
def test_what_is_not_covered_takes_the_stock_forward_and_says_so(device, lora, reason):
    model = adapted("flux2", EXACT(), device, **lora)
    model.single_transformer_blocks[0].attn.norm_k.weight.requires_grad_()
    model.enable_gradient_checkpointing()
    actual = gradients(model, "flux2", device)
    assert notes(model) == {reason}
    assert_close(actual, stock_gradients(model, "flux2", device), 1e-3)


def test_a_block_of_an_unknown_release_trains_under_checkpointing(device):
    model = adapted("flux2", EXACT(), device)
    model.enable_gradient_checkpointing()
    for forward in fused_blocks(model).values():
        forward.agreed = set()
    actual = gradients(model, "flux2", device)
    assert not notes(model)
    assert_close(actual, stock_gradients(model, "flux2", device), 1e-3)


def test_an_encoder_s_layers(device):
    model = quantize(models.build("qwen3"), EXACT(trim=False)).to(device)
    model.add_adapter(LoraConfig(r=2, target_modules=["q_proj", "k_proj", "up_proj"], init_lora_weights=False))
    actual = gradients(model, "qwen3", device)
    assert not notes(model)
    assert_close(actual, stock_gradients(model, "qwen3", device), 1e-3)


def test_a_second_derivative_is_refused(device):
    model = adapted("flux2", INT8Config(), device)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss_of(model, "flux2", device), list(trained(model).values()), create_graph=True)
