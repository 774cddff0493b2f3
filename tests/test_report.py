import json
from types import SimpleNamespace

import pytest
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig, ggml, report
from diffusers_omni_quant.formats import FORMATS
from diffusers_omni_quant.kernels import runtime


@pytest.fixture
def load(checkpoint):
    def load(family, config):
        model_class, folder = checkpoint(family)
        return model_class.from_pretrained(folder, dtype=torch.bfloat16, quantization_config=config)

    return load


def test_plain_data_accounts_for_every_layer_and_byte(load):
    model = load("qwen3", FP8Config("layers.2"))
    data = json.loads(json.dumps(report(model).to_dict()))
    layers = {layer["name"]: layer for layer in data["components"]["model"]["layers"]}
    assert data["bytes"] == sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert layers["model.layers.1.mlp.up_proj"] == {
        "name": "model.layers.1.mlp.up_proj",
        "format": "FP8",
        "bytes": 512 * 256 + 512 * 4,
        "kernel": "torch decode, dense GEMM",
        "note": "no FP8 units on cpu",
    }
    assert layers["model.layers.2.mlp.up_proj"]["note"] == "excluded by 'layers.2'"
    assert layers["model.embed_tokens"]["format"] == "BF16"


def test_compute_fp8_says_when_it_falls_back_to_exact(load):
    text = str(report(load("flux2", GGUFConfig(quant_type="Q8_0", compute="fp8"))))
    assert all(words in text for words in ("Q8_0", "no FP8 units", "sensitive layer", "stock forward"))


def test_users_text_stays_text(load):
    described = report(load("qwen3", FP8Config("[<b>u]p_proj")))
    assert "[<b>u]p_proj" in str(described)
    assert "&lt;b&gt;" in described._repr_html_()
    assert "<b>" not in described._repr_html_()


@pytest.mark.gpu
def test_an_offloaded_model_is_described_where_it_runs(load, device):
    model = load("flux2", FP8Config())
    model.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)
    component = report(model).components["model"]
    assert component.device == "cuda:0"
    assert all(block.fused for block in component.blocks)


class Int8Weight(torch.Tensor):
    """Stands for a BF16 tensor, as torchao's weights do."""

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=torch.bfloat16)
        tensor.codes = values
        return tensor

    def __tensor_flatten__(self):
        return ["codes"], None

    __tensor_unflatten__ = __torch_dispatch__ = classmethod(lambda *_: NotImplemented)


def test_the_layers_of_another_quantizer_are_not_passed_off_as_bf16():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 4, bias=False, dtype=torch.bfloat16) for _ in range(2)))
    model[0]._parameters["weight"] = Int8Weight(torch.zeros(4, 8, dtype=torch.int8))
    model.hf_quantizer = SimpleNamespace(quantization_config=SimpleNamespace(quant_method="torchao"))
    component = report(model).components["model"]
    assert [(layer.format, layer.bytes) for layer in component.layers] == [("Int8Weight", 32), ("BF16", 64)]
    assert (component.method, component.bytes) == ("torchao", 96)


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="pipeline or a model"):
        report("black-forest-labs/FLUX.2-dev")


@pytest.mark.usefixtures("fast_paths")
@pytest.mark.parametrize(
    ("compute", "failing", "kernel"),
    [
        ("exact", "decode", "torch decode, dense GEMM"),
        ("fp8", "decode_to_operand", "torch decode, FP8 GEMM"),
    ],
)
def test_a_block_decoder_that_fell_back_shows(compute, failing, kernel, load, device, monkeypatch):
    def fail(*args):
        raise RuntimeError("no compiler found")

    model = load("flux2", GGUFConfig(quant_type="Q8_0", compute=compute)).to(device)
    layer = model.transformer_blocks[0].attn.to_q
    monkeypatch.setattr(runtime, "_failures", {})
    monkeypatch.setattr(runtime, "triton_obstacle", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: device.index)
    monkeypatch.setattr(getattr(ggml, failing), "kernel", fail)
    with pytest.warns(UserWarning, match="no compiler found"):
        FORMATS["Q8_0"].operand(layer.payload(), layer.code) if compute == "fp8" else layer.dense_weight()
    packed = [layer for layer in report(model).components["model"].layers if layer.format == "Q8_0"]
    assert {(layer.kernel, "no compiler found" in layer.note) for layer in packed} == {(kernel, True)}
