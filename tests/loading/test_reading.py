"""A load reads on threads, ahead of its use. Neither that nor the size of its pieces changes a byte."""

import functools
import math
import threading

import pytest
import safetensors.torch
import torch
from diffusers import UNet2DConditionModel
from diffusers.utils import logging
from hypothesis import given
from hypothesis import strategies as st

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, ggml, quantize
from diffusers_omni_quant.common.errors import InputError
from diffusers_omni_quant.fusion import fused_blocks
from diffusers_omni_quant.kernels.activate import activate
from diffusers_omni_quant.kernels.groups import group_affine
from diffusers_omni_quant.kernels.pixels import transform_pixels
from diffusers_omni_quant.kernels.rows import finish_rows
from diffusers_omni_quant.layers import packed_layers
from diffusers_omni_quant.loading import warming
from diffusers_omni_quant.weights import payload, reading
from diffusers_omni_quant.weights.checkpoints.stored import in_memory
from tests.fusion.test_compiled import unet
from tests.placement.support import load as load_pipeline
from tests.support.gpu import simulated_gpu
from tests.support.models import build, run

HOSTS = pytest.mark.parametrize("name", ["flux2", "qwen3"])
CONFIGS = {"int8": INT8Config(), "fp8": FP8Config(), "q4": GGUFConfig(quant_type="Q4_K", compute="int8")}
DEVICE_MAPS = [None, pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _many_pieces(monkeypatch):
    monkeypatch.setattr(payload, "_LEAST_PIECE", 2**16)
    monkeypatch.setattr(warming, "_LEAST_BYTES", 0)


@pytest.fixture
def pieces(monkeypatch):
    """Those that have been read."""
    seen, read = [], reading._read
    monkeypatch.setattr(reading, "_read", lambda piece, *others: seen.append(piece) or read(piece, *others))
    return seen


def load(kind, folder, config=None, **options):
    return kind.from_pretrained(folder, quantization_config=config, dtype=torch.bfloat16, **options)


def assert_same(model, other):
    state, expected = model.state_dict(), other.state_dict()
    assert state.keys() == expected.keys()
    assert [key for key in state if not torch.equal(state[key].cpu(), expected[key].cpu())] == []


@HOSTS
@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize("device_map", DEVICE_MAPS)
def test_each_layer_is_its_whole_weight_rounded_in_torch(name, method, device_map, checkpoint, device, tmp_path):
    kind, folder = checkpoint(name)
    model, dense = load(kind, folder, CONFIGS[method], device_map=device_map), load(kind, folder)
    assert {tensor.device.type for tensor in model.parameters()} == {device_map or "cpu"}
    for key, layer in packed_layers(model).items():
        weight, (qweight, scale) = dense.get_submodule(key).weight.detach(), layer.payload()
        if method == "q4":
            steps = weight.to(device).split(2**17 // layer.in_features)
            assert torch.equal(qweight.cpu(), torch.cat([ggml.encode(rows, layer.format) for rows in steps]).cpu()), key
            weight = ggml.decode(qweight.cpu(), layer.format, torch.float32)
        codes, scales = finish_rows(weight.float(), weight.dtype, layer.code)
        assert method == "q4" or torch.equal(qweight.cpu(), codes.view(torch.uint8)), key
        assert torch.equal(scale.cpu(), scales.flatten()), key
    model.save_pretrained(tmp_path)
    assert_same(load(kind, tmp_path, device_map=device_map), model)
    assert_same(quantize(dense.to(device), CONFIGS[method]), model)
    assert {tensor.device for tensor in dense.parameters()} == {device}


@HOSTS
@pytest.mark.parametrize("method", ["int8", "q4"])
@pytest.mark.parametrize("device_map", DEVICE_MAPS)
def test_a_weight_that_is_not_finite_is_named(name, method, device_map, tmp_path):
    model = build(name)
    key = next(key for key, _ in model.named_parameters() if key.endswith(("to_k.weight", "k_proj.weight")))
    model.get_parameter(key).data[-1, -1] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"Cannot quantize {key} of .*: it has values that are not finite"):
        load(type(model), tmp_path, CONFIGS[method], device_map=device_map)


@HOSTS
def test_each_byte_is_read_once_and_counted_in_one_bar(name, checkpoint, pieces, monkeypatch, capsys):
    (kind, folder), bars, tqdm = checkpoint(name), [], logging.tqdm_lib.tqdm
    capsys.readouterr()
    monkeypatch.setattr(logging, "tqdm", lambda **options: bars.append(tqdm(**options | {"delay": 0})) or bars[-1])
    with torch.inference_mode():
        model = load(kind, folder, INT8Config())
    stored = sum(t.nbytes for path in folder.glob("*.safetensors") for t in safetensors.torch.load_file(path).values())
    assert sum(piece.into.nbytes for piece in pieces) == stored
    scales = sum(layer.scale.nbytes for layer in packed_layers(model).values())
    assert [(bar.n, bar.total) for bar in bars] == [(sum(p.nbytes for p in model.parameters()) + scales,) * 2]
    assert {line.split(":")[0] for line in capsys.readouterr().err.splitlines() if line} == {f"Loading {kind.__name__}"}


@pytest.mark.parametrize("is_saved", [False, True], ids=["quantized at load", "saved and placed"])
def test_a_pipeline_has_one_bar(is_saved, monkeypatch, tmp_path):
    load_pipeline().save_pretrained(tmp_path, max_shard_size="2MB")
    bars, start = [], logging.tqdm_lib.tqdm.__init__
    monkeypatch.setattr(logging.tqdm_lib.tqdm, "__init__", lambda bar, *a, **k: start(bar, *a, **k) or bars.append(bar))
    monkeypatch.setattr(logging.tqdm_lib.tqdm, "close", lambda bar: None)  # A closed bar looks like a hidden one.
    with simulated_gpu():
        load_pipeline(None, tmp_path, device_map="auto") if is_saved else load_pipeline(device_map="cpu")
    (bar,) = [bar for bar in bars if not bar.disable]
    assert bar.unit == "B" and bar.n == bar.total > 2**22 and logging.is_progress_bar_enabled()


def test_a_pipeline_s_kernels_all_start_to_compile_before_its_first_weight(pieces, monkeypatch):
    started = []
    monkeypatch.setattr("diffusers_omni_quant.hosts.arrival.work_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(warming, "_pixel_tasks", lambda *given: ())
    monkeypatch.setattr(warming, "_tasks", lambda *given: started.append((len(pieces), *given)) or ())
    pipeline = load_pipeline(use_safetensors=True)
    ((read, layers, blocks, _),), models = started, (pipeline.transformer, pipeline.text_encoder)
    assert read == 0 and set(layers) == {layer for model in models for layer in packed_layers(model).values()}
    assert set(blocks) == {model.get_submodule(name) for model in models for name in fused_blocks(model)}


@HOSTS
@pytest.mark.parametrize("inside", ["diffusers_omni_quant.weights.payload._Making.take", "torch.nn.Module.__getattr__"])
def test_an_interrupt_stops_the_threads(name, inside, checkpoint, pieces, monkeypatch):
    """In our own code, or in the host library's between two tensors."""
    kind, folder = checkpoint(name)
    original = payload._Making.take if inside.endswith("take") else torch.nn.Module.__getattr__

    def interrupted(*args):
        if len(pieces) > payload._PIECES_AHEAD:
            raise KeyboardInterrupt
        return original(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as kept:  # A notebook keeps the traceback.
        patch.setattr(inside, interrupted)
        load(kind, folder, INT8Config())
    for thread in (thread for thread in threading.enumerate() if thread.name.startswith("omni-quant-reader")):
        thread.join(30)
        assert not thread.is_alive(), kept
    read, _ = len(pieces), pieces.clear()
    load(kind, folder, INT8Config())
    assert read < len(pieces)


@given(st.permutations([2, 3, 4, 5]), st.integers(0, 4), st.integers(1, 4), st.data())
def test_rows_of_a_reshaped_tensor(sizes, old, new, data):
    values = torch.arange(120.0).view(math.prod(sizes[:old]), -1)
    shape = (math.prod(sizes[-new:]), *sizes[:-new])
    start = data.draw(st.integers(0, shape[0] - 1))
    stop = data.draw(st.integers(start + 1, shape[0]))
    assert torch.equal(in_memory(values).reshaped(shape).read_rows(start, stop), values.view(shape)[start:stop])


@pytest.mark.parametrize("name", ["flux2", "qwen_image", "qwen3"])
def test_the_activation_kernels_that_a_model_will_use_are_foreseen(name, checkpoint, fast_paths, device, monkeypatch):
    model, forms, original = load(*checkpoint(name), INT8Config()).to(device), set(), activate.run

    def note(gate, up, plain, *others):
        forms.add((gate.shape[2], gate.dtype, up is None, None if plain is None else plain.shape[2], *others))
        return original(gate, up, plain, *others)

    monkeypatch.setattr(activate, "run", note)
    blocks = [model.get_submodule(key) for key in fused_blocks(model)]
    for task in warming._tasks(list(packed_layers(model).values()), blocks, device):
        if task.func is not warming._multiply or device.type == "cuda":
            task()
    foreseen, _ = set(forms), forms.clear()
    with torch.no_grad():
        run(model, name, device, torch.bfloat16)
    assert forms == foreseen != set()


def decoding(device, folder):
    vae = load_pipeline(use_safetensors=True).vae.to(device)
    return functools.partial(vae.decode, torch.zeros(1, vae.config.latent_channels, 4, 4, device=device))


def unet_step(device, folder):
    unet().save_pretrained(folder)
    model = UNet2DConditionModel.from_pretrained(folder, quantization_config=INT8Config()).to(device)
    return functools.partial(model, torch.zeros(1, 4, 4, 4, device=device), 1, torch.zeros(1, 3, 64, device=device))


@pytest.mark.parametrize("prepare", [decoding, unet_step])
def test_the_widths_of_the_kernels_for_pixels_are_foreseen(fast_paths, device, monkeypatch, tmp_path, prepare):
    forms, convnets = set(), []
    monkeypatch.setattr(warming.Warming, "start", lambda self, device: convnets.extend(self._convnets))
    call = prepare(device, tmp_path)

    def note(operation, original, x, *others, **options):
        forms.add((operation.name, x.shape[4], x.dtype))
        return original(x, *others, **options)

    for operation in (transform_pixels, group_affine):
        monkeypatch.setattr(operation, "run", functools.partial(note, operation, operation.run))
    for task in warming._pixel_tasks(convnets, device):
        task()
    expected, _ = set(forms), forms.clear()
    with torch.no_grad():
        call()
    assert set() < forms <= expected
