"""Checkpointed blocks as single nodes, replayed as CUDA graphs. Without a GPU, a trace stands in for a graph."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from diffusers_omni_quant import FP8Config, INT8Config, report
from diffusers_omni_quant.fusion import fused_blocks, replay
from tests.fusion.test_replay import Trace, make_every_call_wait_for_python
from tests.training.support import adapted, gradients, loss_of, trained
from tests.training.test_gradients import assert_close, count_calls

pytestmark = pytest.mark.slow

STEPS = 4  # Enough to capture and to replay.


@pytest.fixture(autouse=True)
def _replaying(monkeypatch, fast_paths):
    make_every_call_wait_for_python(monkeypatch)
    if not torch.cuda.is_available():
        monkeypatch.setattr(replay, "Graph", Trace)
        monkeypatch.setattr(replay, "stream_for", lambda tensors: "a stream")


def pair(case, device, config=None, dtype=torch.float32):
    """A checkpointed model, and a twin whose blocks are differentiated kernel by kernel."""
    model = adapted(case, config or FP8Config(activation_scheme="none"), device, dtype)
    twin = copy.deepcopy(model)
    model.enable_gradient_checkpointing()
    return model, twin


@pytest.mark.parametrize(
    ("case", "dtype"), [("flux2", torch.bfloat16), ("qwen_image21", torch.float32), ("vace", torch.float32)], ids=str
)
def test_replays_follow_the_optimizer(device, case, dtype, monkeypatch):
    is_narrow = dtype == torch.bfloat16
    model, twin = pair(case, device, INT8Config() if is_narrow else None, dtype)
    options = {"dtype": dtype, "autocast": dtype if is_narrow else None}
    for _ in range(STEPS - 1):
        earlier = gradients(model, case, device, **options)
    for each in (model, twin):
        for name, parameter in trained(each).items():
            parameter.detach().mul_(-2 if "lora_B" in name else 1)
    calls = count_calls(monkeypatch, replay.Graph, "replay")
    actual, expected = gradients(model, case, device, **options), gradients(twin, case, device, **options)
    assert len(calls) == 2 * len(fused_blocks(model)), {each.note for each in report(model).components["model"].blocks}
    assert_close(actual, expected, 0.1 if is_narrow else 1e-4)
    with pytest.raises(AssertionError):
        assert_close(earlier, expected, 0.5)


def test_freezing_an_adapter_is_seen_and_a_parameter_s_hook_runs_once(device):
    (model, twin), seen = pair("flux1", device), []
    for _ in range(STEPS):
        gradients(model, "flux1", device)
    for each in (model, twin):
        each.transformer_blocks[0].attn.to_k.requires_grad_(False)
    model.transformer_blocks[0].attn.to_q.lora_A.default.weight.register_hook(seen.append)
    assert_close(gradients(model, "flux1", device), gradients(twin, "flux1", device), 1e-4)
    assert len(seen) == 1


@pytest.mark.parametrize("change", ["a hook", "a trained norm", "a checkpoint of the whole"])
def test_blocks_of_both_kinds_in_one_pass(device, change):
    model, twin = pair("flux1", device)
    if change == "a hook":
        model.single_transformer_blocks[0].register_forward_hook(lambda *_: None)
    for each in (model, twin) if change == "a trained norm" else ():
        each.single_transformer_blocks[0].attn.norm_k.weight.requires_grad_()
    if change == "a checkpoint of the whole":
        model.disable_gradient_checkpointing()
        loss = checkpoint(loss_of, model, "flux1", device, use_reentrant=False)
    else:
        loss = loss_of(model, "flux1", device)
    loss.backward(retain_graph=True)
    loss.backward()
    actual = {name: each.grad / 2 for name, each in trained(model).items() if each.grad is not None}
    assert_close(actual, gradients(twin, "flux1", device), 1e-4)


def test_a_loss_that_is_kept_holds_no_block_and_no_input(device):
    (model, _), inputs = pair("flux1", device), []
    model.x_embedder.register_forward_hook(lambda *call: inputs.append(weakref.ref(call[2].untyped_storage())))
    loss = loss_of(model, "flux1", device)
    assert inputs[0]() is not None
    block = weakref.ref(model.transformer_blocks[0])
    del model
    gc.collect()
    loss.backward()
    gc.collect()
    assert inputs[0]() is None and block() is None
