"""Blocks replayed as CUDA graphs. Without a GPU, a trace stands in: it too keeps numbers, and weights by address."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from diffusers_omni_quant import INT8Config, quantize, report
from diffusers_omni_quant.common import cuda_graphs
from diffusers_omni_quant.fusion import block_forwards, compiled, replay
from tests.fusion.test_compiled import anima
from tests.fusion.test_compiled import run as run_anima
from tests.support.models import ENCODERS, TRANSFORMERS, inputs

CALLS = 4  # Enough to capture and to replay.


class Trace(TorchDispatchMode):
    def __init__(self, function, tensors):
        super().__init__()
        self.steps, self.captured, self.inputs = [], True, [tensor.clone() for tensor in tensors]
        self.values = {id(tensor): tensor for tensor in self.inputs}
        with self:
            self.outputs = function(self.inputs)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kept = tree_map_only(torch.Tensor, lambda x: x if id(x) in self.values else x.data, (args, kwargs or {}))
        result = operation(*args, **kwargs or {})
        self.values |= {id(each): each for each in tree_leaves(result)}
        self.steps.append((operation, kept, result))
        return result

    def replay(self, tensors):
        values = dict(zip(map(id, self.inputs), tensors, strict=True))
        for operation, kept, result in self.steps:
            args, kwargs = tree_map_only(torch.Tensor, lambda x: values.get(id(x), x), kept)
            values.update(zip(map(id, tree_leaves(result)), tree_leaves(operation(*args, **kwargs)), strict=True))
        return [values[id(each)] for each in self.outputs]


def make_every_call_wait_for_python(monkeypatch):
    times = iter(range(10**6, 0, -1))  # Each timed call takes far less than the one before it.
    monkeypatch.setattr(replay, "timed", lambda call, stream: (call(), *[next(times)] * 2))
    monkeypatch.setattr(replay, "_CAPTURE_COST", 1e-6)
    monkeypatch.setattr(cuda_graphs, "_SPARE", 0)  # Other processes may have filled the card.


@pytest.fixture(autouse=True)
def _replaying(monkeypatch, fast_paths):
    make_every_call_wait_for_python(monkeypatch)
    if not torch.cuda.is_available():
        monkeypatch.setattr(replay, "Graph", Trace)
        monkeypatch.setattr(replay, "stream_for", lambda tensors: "a stream")
        monkeypatch.setattr(compiled, "device_obstacle", lambda device: None)
    with torch.no_grad():
        yield


def load(family, device):
    return quantize((TRANSFORMERS | ENCODERS)[family]().to(device).eval(), INT8Config())


def replayed(model):
    return {block.replayed for block in report(model).components["model"].blocks}


def assert_replays_exactly(model, call):
    """A copy has no graphs, and its first call makes none."""
    expected = call(copy.deepcopy(model))
    assert all(torch.equal(call(model), expected) for _ in range(CALLS))
    assert replayed(model) == {True}, {block.note for block in report(model).components["model"].blocks}
    return expected


def caller(family, device, **changes):
    arguments = inputs(family, device) | changes
    return lambda model: model(**arguments)[0]


@pytest.mark.parametrize("mode", [torch.no_grad, pytest.param(torch.inference_mode, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["flux2", "qwen_image", "qwen3", "t5"])
def test_the_first_result_equals_the_later_ones_and_new_inputs_count(family, mode, device):
    model, options = load(family, device), {"use_cache": False} if family == "qwen3" else {}
    arguments = inputs(family, device)
    first = next(iter(arguments))
    with mode():
        result = assert_replays_exactly(model, caller(family, device, **options))
        other = caller(family, device, **options, **{first: arguments[first].flip(1)})
        assert not torch.equal(assert_replays_exactly(model, other), result)


def test_whatever_changes_a_block_is_seen(device):
    model, call = load("flux2", device), caller("flux2", device)
    layer = model.transformer_blocks[0].attn.to_q

    def move():
        layer.qweight.data = layer.qweight.data.flip(0)

    changes = [
        move,
        lambda: layer.qweight.data.copy_(layer.qweight.flip(1)),
        lambda: model.add_adapter(LoraConfig(r=4, target_modules=["to_k"], init_lora_weights=False)),
        lambda: model.set_adapters("default", 0.5),
        lambda: model.disable_adapters(),
        lambda: setattr(model.transformer_blocks[0].norm1, "eps", 1.0),
    ]
    before = assert_replays_exactly(model, call)
    for change in changes:
        change()
        after = assert_replays_exactly(model, call)
        assert not torch.equal(after, before)
        before = after


def test_hooks_still_run(device):
    model, call, seen = load("flux2", device), caller("flux2", device), []
    block = model.transformer_blocks[0]
    block.register_forward_hook(lambda module, args, output: seen.append(output[1]))
    assert_replays_exactly(model, call)
    assert len({each.data_ptr() for each in seen}) == CALLS + 1
    block.ff.register_forward_hook(lambda *args: seen.clear())
    call(model)
    assert len(seen) == 1


def test_a_key_cache_gets_no_graph(device):
    model = load("qwen3", device)
    for _ in range(CALLS):
        caller("qwen3", device, use_cache=True)(model)
    assert replayed(model) == {False}


def test_a_failed_capture_is_harmless(device, monkeypatch):
    model, call = load("flux2", device), caller("flux2", device)
    expected, graph = call(model), replay.Graph

    def waits_for_the_gpu(function, tensors):
        return graph(lambda inputs: [function(inputs)[0].sum().item() + None], tensors)

    monkeypatch.setattr(replay, "Graph", waits_for_the_gpu)
    assert all(torch.equal(call(model), expected) for _ in range(CALLS))
    assert all("no CUDA graph" in block.note for block in report(model).components["model"].blocks)
    assert torch.randn(4, device=device).isfinite().all()
    monkeypatch.setattr(replay, "Graph", graph)
    replay._refusals.clear()
    assert_replays_exactly(copy.deepcopy(model), call)


def test_a_block_that_keeps_the_gpu_busy_gets_no_graph(device, monkeypatch):
    monkeypatch.setattr(replay, "timed", lambda call, stream: (call(), 1, 2))
    model = load("flux2", device)
    for _ in range(CALLS):
        caller("flux2", device)(model)
    assert replayed(model) == {False}


def test_nothing_is_captured_while_another_thread_runs_a_model(device, monkeypatch):
    monkeypatch.setattr(replay, "_REST", 1)
    model, call, meeting = load("flux2", device), caller("flux2", device), threading.Barrier(2, timeout=60)
    dense = torch.nn.Identity()
    dense.register_forward_hook(lambda *_: (meeting.wait(), meeting.wait()))
    with ThreadPoolExecutor(1) as other:
        running = other.submit(dense, None)
        meeting.wait()
        for _ in range(CALLS):
            call(model)
        assert {block.note for block in report(model).components["model"].blocks} == {
            "no CUDA graph while another thread may use the GPU"
        }
        meeting.wait()
        running.result()
        assert_replays_exactly(model, call)  # An idle thread is no obstacle.


def test_moving_a_model_drops_its_graphs_and_they_do_not_keep_it(device):
    model, call = load("flux2", device), caller("flux2", device)
    assert_replays_exactly(model, call)
    assert replayed(model.cpu()) == {False}
    assert_replays_exactly(model.to(device), call)
    block = weakref.ref(model.transformer_blocks[0])
    del model
    gc.collect()
    assert block() is None


@pytest.mark.gpu
def test_graphs_share_one_pool_that_can_be_released(device):
    model, call = load("flux2", device), caller("flux2", device)
    cuda_graphs.release(device)
    expected = assert_replays_exactly(model, call)
    held = cuda_graphs.held_bytes(device)
    assert_replays_exactly(other := copy.deepcopy(model), call)
    assert 0 < held == cuda_graphs.held_bytes(device)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    assert torch.equal(call(other), expected)
    cuda_graphs.release(device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - held
    assert replayed(model) == {False}
    assert_replays_exactly(model, call)


@pytest.mark.gpu
def test_compiled_blocks_are_replayed_with_an_adapter_s_scale(device, monkeypatch):
    monkeypatch.setattr("diffusers_omni_quant.fusion.blocks.FEWEST_BYTES", 0)
    model = quantize(anima().to(device).eval(), INT8Config())
    model.add_adapter(LoraConfig(r=4, target_modules=["to_q", "net.2"], init_lora_weights=False))
    first = assert_replays_exactly(model, run_anima)
    model.set_adapters("default", 0.5)
    assert not torch.equal(assert_replays_exactly(model, run_anima), first)
    assert all(isinstance(forward, compiled.CompiledForward) for forward in block_forwards(model).values())
