import accelerate
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

from diffusers_omni_quant.layers import packed_layers
from tests.support.models import relative_error

from .subjects import BACKENDS, LEAVES, MODES, draw, load_miniature, lora_weights, offload, prefixed, stock_blocks


def bytes_on_gpu(model):
    return sum(layer.qweight.nbytes for layer in packed_layers(model).values() if layer.qweight.is_cuda)


@pytest.mark.parametrize("mode", MODES)
def test_two_calls_in_a_row_agree(subject, mode, tmp_path):
    offload(subject.model, mode, subject.device, tmp_path)
    assert torch.equal(subject.check(), subject.run())
    if mode == "model" or mode.startswith("block"):
        subject.check_fused()
    elif subject.fused:
        assert stock_blocks(subject.model) <= {"hooks on inner modules"}
    if mode != "model":
        assert bytes_on_gpu(subject.model) == 0


@pytest.mark.parametrize("mode", MODES)
def test_fused_and_live_adapters_are_offloaded_too(make_subject, mode, tmp_path):
    subject = make_subject("flux2", "gguf")
    subject.load_lora("fused")
    subject.each_pipeline("fuse_lora")
    subject.each_pipeline("unload_lora_weights")
    fused = subject.run()
    subject.load_lora("live", seed=2)
    offload(subject.model, mode, subject.device, tmp_path)
    assert torch.equal(subject.check(unlike=fused), subject.run())


@pytest.mark.parametrize("mode", [mode for mode in MODES if "disk" not in mode.values[0]])
def test_an_offloaded_model_fuses_and_unfuses(make_subject, mode, tmp_path):
    subject = make_subject("flux2", "gguf")
    plain = subject.run()
    subject.load_lora()
    offload(subject.model, mode, subject.device, tmp_path)
    subject.model.fuse_lora()
    subject.check(unlike=plain)
    subject.model.unfuse_lora()
    subject.check(unlike=plain)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode.values[0] in ("block", "leaf", "block_stream")])
def test_an_adapter_loads_and_unloads_under_group_offload(make_subject, mode, tmp_path):
    subject = make_subject("flux2", "gguf")
    offload(subject.model, mode, subject.device, tmp_path)
    plain = subject.run()
    subject.load_lora()
    subject.check(unlike=plain)
    subject.each_pipeline("unload_lora_weights")
    assert torch.equal(subject.run(), plain)


@pytest.mark.parametrize("mode", ["sequential", "block"])
def test_dequantize_refuses_weights_that_hooks_hold(make_subject, mode, tmp_path):
    subject = make_subject("flux2", "gguf")
    offload(subject.model, mode, subject.device, tmp_path)
    with pytest.raises(RuntimeError, match="before sequential or group offloading"):
        subject.model.dequantize()
    subject.check()


@pytest.mark.parametrize("name", ["flux2", "mistral3"])
@pytest.mark.parametrize("backend", ["int8", "gguf"])
@pytest.mark.parametrize("place", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
def test_a_device_map_that_offloads_one_block(make_subject, loud_checkpoint, device, tmp_path, name, backend, place):
    subject = make_subject(name, backend)
    block = "single_transformer_blocks.1" if name == "flux2" else "model.language_model.layers.1"
    device_map, path = {block: place}, ""
    for part in block.split("."):
        siblings = (child for child, _ in subject.twin.get_submodule(path[:-1]).named_children() if child != part)
        device_map |= {path + sibling: 0 if device.type == "cuda" else "cpu" for sibling in siblings}
        path += f"{part}."
    model_class, folder = loud_checkpoint(name)
    model = model_class.from_pretrained(
        folder,
        dtype=torch.float32,
        quantization_config=BACKENDS[backend](),
        device_map=device_map,
        offload_folder=tmp_path,
    )
    assert torch.equal(subject.check(model), subject.run(model))
    assert all(layer.qweight.is_meta for layer in packed_layers(model.get_submodule(block)).values())
    if subject.is_encoder:
        model.save_pretrained(tmp_path / "saved")
        subject.check(model_class.from_pretrained(tmp_path / "saved", dtype=torch.float32).to(device))


def test_the_hooks_of_a_device_map_leave_resident_blocks_fused(subject):
    before = subject.run()
    accelerate.dispatch_model(subject.model, {"": subject.device}, force_hooks=True)
    assert torch.equal(subject.run(), before)
    subject.check_fused()


def test_a_layer_that_a_device_map_puts_elsewhere_unfuses_its_block(make_subject, device):
    model = accelerate.dispatch_model(make_subject("flux2", "gguf").model, {"": device}, force_hooks=True)
    add_hook_to_module(model.transformer_blocks[0].attn.to_q, AlignDevicesHook("meta"))
    assert stock_blocks(model) == {"hooks on inner modules"}


@pytest.mark.parametrize("name", ["flux2", "mistral3"])
def test_a_device_map_is_planned_on_quantized_sizes(make_subject, loud_checkpoint, device, name):
    subject, (model_class, folder) = make_subject(name, "gguf"), loud_checkpoint(name)
    dense = sum(parameter.nbytes for parameter in subject.twin.parameters())
    model = model_class.from_pretrained(
        folder,
        dtype=torch.float32,
        quantization_config=BACKENDS["gguf"](),
        device_map="balanced",
        max_memory={"cpu": 2**32} | {0 if device.type == "cuda" else "cpu": int(0.9 * dense)},
    )
    assert all(parameter.device == device for parameter in model.parameters())
    subject.check(model)


PIPELINE_MODES = {
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "sequential": lambda pipeline, device: pipeline.enable_sequential_cpu_offload(device=device),
    "group": lambda pipeline, device: pipeline.enable_group_offload(device, **LEAVES),
    "stream": lambda pipeline, device: pipeline.enable_group_offload(device, **LEAVES, use_stream=True),
}


@pytest.mark.parametrize("backend", ["int8", pytest.param("gguf", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "mode", [pytest.param(mode, marks=[] if mode == "group" else [pytest.mark.gpu]) for mode in PIPELINE_MODES]
)
def test_a_whole_pipeline(device, backend, mode):
    resident, offloaded = load_miniature(backend).to(device), load_miniature(backend)
    PIPELINE_MODES[mode](offloaded, device)
    first = draw(offloaded)
    assert relative_error(first, draw(resident)) < 0.05
    assert torch.equal(first, draw(offloaded))

    for pipeline in (resident, offloaded):
        pipeline.load_lora_weights(prefixed("transformer", lora_weights(pipeline.transformer, strength=2)))
    expected = draw(resident)
    assert relative_error(draw(offloaded), expected) < 0.5 * relative_error(first, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fp8", "gguf"])
@pytest.mark.parametrize(
    "device_map", ["cuda", "balanced", {"transformer": 0, "vae": 0, "text_encoder": "cpu"}], ids=str
)
def test_a_pipeline_with_a_device_map(device, backend, device_map):
    placed = load_miniature(backend, device_map=device_map)
    first = draw(placed)
    assert relative_error(first, draw(load_miniature(backend).to(device))) < 0.05
    assert torch.equal(first, draw(placed))
    assert all(parameter.is_cuda for parameter in placed.transformer.parameters())
    assert stock_blocks(placed.transformer) == set()
