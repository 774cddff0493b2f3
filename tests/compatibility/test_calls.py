import copy
import gc
import pickle
import weakref

import diffusers
import pytest
import torch

from diffusers_omni_quant import report
from diffusers_omni_quant.layers import packed_layers
from tests.support.models import relative_error, run

from .subjects import BACKENDS, EXACT, draw, load_miniature, twin_of


def payload(model):
    return [p.cpu().clone() for p in model.state_dict().values() if not p.is_floating_point()]


def same(tensors, others):
    return all(torch.equal(one, other) for one, other in zip(tensors, others, strict=True))


def test_moving_and_casting_leave_the_packed_weights_alone(subject):
    packed, before = payload(subject.model), subject.check()
    subject.check_fused()
    assert torch.equal(subject.run(subject.model.to("cpu").to(subject.device)), before)
    for dtype, cast in ((torch.bfloat16, lambda m: m.to(torch.bfloat16)), (torch.float16, lambda m: m.half())):
        model, twin = cast(subject.model), cast(subject.twin)
        assert {model.dtype, *(layer.weight.dtype for layer in packed_layers(model).values())} == {dtype}
        actual, expected = (subject.run(m, dtype=dtype, batch=1, side=2) for m in (model, twin))
        assert actual.dtype == dtype
        assert relative_error(actual, expected) < subject.tolerance + 0.03
    assert same(payload(subject.model), packed)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["deepcopy", "pickle"])
def test_a_copy_shares_nothing_with_the_original(subject, clone):
    copied = clone(subject.model)
    before = subject.run()
    for parameter in subject.model.parameters():
        parameter.data.zero_()
    assert torch.equal(subject.run(copied), before)
    subject.check_fused(copied)


def test_a_state_dict_restores_a_model(subject):
    before, state = subject.run(), copy.deepcopy(subject.model.state_dict())
    for parameter in subject.model.parameters():
        parameter.data.zero_()
    subject.model.load_state_dict(state)
    assert torch.equal(subject.run(), before)


def test_dequantize_leaves_a_plain_model(subject, tmp_path):
    subject.model.dequantize()
    model = subject.model
    assert [type(module) for module in model.modules()] == [type(module) for module in subject.twin.modules()]
    assert same(model.state_dict().values(), subject.twin.state_dict().values())
    assert relative_error(subject.run(), subject.run(subject.twin)) < 1e-6
    assert report(model).components["model"].method is None
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


def test_inference_mode(subject):
    before = subject.run()
    with torch.inference_mode():
        assert torch.equal(subject.run(), before)
    subject.check_fused()


@pytest.mark.parametrize("name", ["flux2", "mistral3"])
def test_loading_in_inference_mode(make_subject, loud_checkpoint, device, name):
    subject, (model_class, folder) = make_subject(name, "fp8"), loud_checkpoint(name)
    with torch.inference_mode():
        model = model_class.from_pretrained(folder, dtype=torch.float32, quantization_config=BACKENDS["fp8"]())
        assert torch.equal(subject.run(model.to(device)), subject.run())


@pytest.mark.parametrize("name", ["flux2", "flux1", "wan"])
@pytest.mark.parametrize("backend", ["fp8", "int8", "gguf"])
def test_joined_qkv_projections_stay_quantized(make_subject, name, backend):
    subject = make_subject(name, backend)
    before, size = subject.run(), report(subject.model).to_dict()["bytes"]
    subject.model.fuse_qkv_projections()
    assert any(getattr(module, "fused_projections", False) for module in subject.model.modules())
    assert report(subject.model).to_dict()["bytes"] == size
    assert relative_error(subject.check(), before) < EXACT
    subject.model.unfuse_qkv_projections()
    assert torch.equal(subject.run(), before)


def test_deleting_a_model_frees_it_without_the_cycle_collector(subject):
    subject.run()
    parameters = [weakref.ref(parameter) for parameter in subject.model.parameters()]
    gc.disable()
    try:
        subject.model = None
        assert not any(parameter() is not None for parameter in parameters)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["flux2", "mistral3"])
def test_loading_leaves_no_cycle_either(loud_checkpoint, name):
    model_class, folder = loud_checkpoint(name)

    def survivors(**options):
        parameters = [weakref.ref(p) for p in model_class.from_pretrained(folder, **options).parameters()]
        return any(parameter() is not None for parameter in parameters)

    gc.disable()
    try:
        assert survivors(quantization_config=BACKENDS["fp8"]()) <= survivors()
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", BACKENDS)
def test_t5_in_float16_keeps_its_float32_layers(checkpoint, device, backend):
    model_class, folder = checkpoint("t5")
    model = model_class.from_pretrained(folder, dtype=torch.float16, quantization_config=BACKENDS[backend]()).to(device)
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    error = relative_error(run(model, "t5", device), run(twin_of(model, folder), "t5", device))
    assert error < (0.01 if backend == "gguf" else 0.09)


@pytest.mark.parametrize("backend", ["int8", "gguf"])
def test_from_pipe_and_casting_a_pipeline(device, backend):
    pipeline = load_miniature(backend).to(device)
    before, packed = draw(pipeline), payload(pipeline.transformer)
    other = diffusers.Flux2Pipeline.from_pipe(pipeline)
    assert other.transformer is pipeline.transformer
    assert torch.equal(draw(other), before)
    other.to(torch.bfloat16)
    assert other.transformer.dtype == other.text_encoder.dtype == torch.bfloat16
    assert same(payload(other.transformer), packed)
    assert relative_error(draw(other), before) < 0.1


def test_a_packed_weight_refuses_writes(make_subject):
    layer = make_subject("flux2", "gguf").model.transformer_blocks[0].attn.to_q
    with pytest.raises(RuntimeError, match="dequantize"):
        layer.weight.data += 1


def test_qlora_s_cast_of_every_vector_to_float32_changes_nothing(subject):
    before = subject.run()
    for parameter in subject.model.parameters():
        if parameter.ndim == 1:
            parameter.data = parameter.data.float()
    assert torch.equal(subject.run(), before)


def test_the_parameter_count_is_the_dense_model_s(subject):
    assert subject.model.num_parameters() == subject.twin.num_parameters()


def test_a_controlnet_copies_its_weights_from_a_quantized_transformer(make_subject):
    subject, sizes = make_subject("flux1", "int8"), {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    made, expected = (diffusers.FluxControlNetModel.from_transformer(model, **sizes) for model in subject.both)
    assert same(made.transformer_blocks.state_dict().values(), expected.transformer_blocks.state_dict().values())
    assert "quantization_config" not in made.config
