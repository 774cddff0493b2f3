"""A pipeline that is placed as it loads has each weight written once, where it will live."""

import pytest
import torch

from diffusers_omni_quant.layers import packed_layers
from diffusers_omni_quant.loading.supply import Supply
from diffusers_omni_quant.placement.copies import InMemory
from diffusers_omni_quant.placement.members import member_of
from diffusers_omni_quant.placement.parts import REST
from tests.placement.support import load, tight
from tests.support.gpu import simulated_gpu
from tests.support.shallow import OUT_LAYERS

LARGE = ("transformer", "text_encoder")


def draw(pipeline):
    generator = torch.Generator().manual_seed(0)
    settings = {"num_inference_steps": 1, "height": 16, "width": 16, "output_type": "pt"}
    return pipeline(prompt="a red circle", generator=generator, **settings, **OUT_LAYERS)[0].cpu()


@pytest.mark.parametrize("is_saved", [False, True], ids=["quantized at load", "saved"])
@pytest.mark.parametrize("streams", [False, True], ids=["resident", "streamed"])
def test_a_weight_stays_where_it_was_written(is_saved, streams, device, monkeypatch, tmp_path):
    plain, written, empty = load(), [], Supply._empty
    plain.save_pretrained(tmp_path)
    monkeypatch.setattr(Supply, "_empty", lambda *args: written.append(empty(*args)) or written[-1])
    with simulated_gpu() as card:
        options = {"device_map": "auto", "max_memory": tight(plain) if streams else None}
        placed = load(None, tmp_path, **options) if is_saved else load(**options)
        addresses = {tensor.data_ptr() for tensor in written}
        for model in (getattr(placed, name) for name in LARGE):
            blocks = [part for part in member_of(model).parts.values() if part.path != REST]
            assert all(tensor.data_ptr() in addresses for part in blocks for tensor in part.tensors)
            assert any(isinstance(part.copy, InMemory) for part in blocks) == streams
            assert streams or all(card.holds(layer.qweight) for layer in packed_layers(model).values())
        written.clear()
        assert torch.equal(draw(placed), draw(plain.to(device)))
