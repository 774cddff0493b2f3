"""FLUX.1 adapters whose `x_embedder` is narrower or wider than the model's, where a file packs that layer."""

import diffusers
import pytest
import torch

from diffusers_omni_quant import FP8Config
from tests.support.exact import relative_error
from tests.support.published import config_only, formats, write_safetensors

SIZES = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
SIZES |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 6, 6), "out_channels": 64}


@pytest.mark.parametrize(("model_width", "adapter_width"), [(384, 64), (64, 128)], ids=["fill", "control"])
@torch.no_grad()
def test_it_acts_as_on_the_dense_model(model_width, adapter_width, tmp_path, monkeypatch):
    # diffusers 0.40 asks for one to widen a layer.
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cpu"))
    torch.manual_seed(0)
    dense = diffusers.FluxTransformer2DModel(in_channels=model_width, **SIZES).eval()
    tensors = {name: t.to(torch.float8_e4m3fn) if t.ndim == 2 else t for name, t in dense.state_dict().items()}
    dense.load_state_dict(tensors)
    config = FP8Config(weights=write_safetensors(tmp_path / "model.safetensors", tensors), activation_scheme="none")
    quantized = type(dense).from_pretrained(config_only(dense, tmp_path / "base"), quantization_config=config)
    assert "x_embedder" in formats(quantized)
    adapter = {"lora_A": torch.randn(4, adapter_width), "lora_B": torch.randn(32, 4)}
    inputs = [torch.randn(1, 4, max(model_width, adapter_width)), torch.randn(1, 2, 32), torch.randn(1, 32)]
    inputs += [torch.tensor([0.5]), torch.randn(4, 3), torch.randn(2, 3)]

    def output(model):
        others = dict.fromkeys(("scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
        pipeline = diffusers.FluxPipeline(transformer=model, **others)
        pipeline.load_lora_weights({f"transformer.x_embedder.{name}.weight": t for name, t in adapter.items()})
        return model(*inputs)[0]

    assert relative_error(output(quantized), output(dense)) < 1e-4
