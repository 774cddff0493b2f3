"""The real allocator under a hard cap, with models large enough for it to matter. Run it with each allocator."""

import copy
import gc

import diffusers
import pytest
import torch

from diffusers_omni_quant import fit

from .support import hard_cap, streamed

MIB = 2**20
PAGE = 20 * MIB  # Expandable segments grow by this, and torch checks its cap before it rounds up.
pytestmark = pytest.mark.gpu


@pytest.fixture
def card():
    """In place of the one that counts."""
    gc.collect()
    torch.cuda.empty_cache()


def is_expandable():
    return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def transformer(seed):
    """About 830 MiB, in CPU memory."""
    torch.manual_seed(seed)
    with torch.device("cuda"):
        sizes = {"num_layers": 2, "num_single_layers": 24, "num_attention_heads": 8, "joint_attention_dim": 64}
        return diffusers.Flux2Transformer2DModel(**sizes).eval().bfloat16().cpu()


@torch.no_grad()
def output(model, tokens=256):
    shapes = {"hidden_states": (1, tokens, 128), "encoder_hidden_states": (1, 8, 64), "timestep": (1,)}
    shapes |= {"guidance": (1,), "img_ids": (tokens, 4), "txt_ids": (8, 4)}
    generator = torch.Generator().manual_seed(0)
    inputs = {name: torch.rand(shape, generator=generator).cuda().bfloat16() for name, shape in shapes.items()}
    return model(**inputs).sample.cpu()


def resident_output(model, tokens=256):
    return output(copy.deepcopy(model).cuda(), tokens)


def test_two_models_take_turns_on_a_card_that_holds_one():
    models = [transformer(0), transformer(1)]
    expected = [resident_output(model) for model in models]
    with hard_cap(1300 * MIB):
        for model in models:
            fit(model)
        for index in (0, 1, 0, 1, 1):
            assert torch.equal(output(models[index]), expected[index]) and not streamed(models[index], "model")
        assert torch.equal(output(models[0].to("cuda")), expected[0])
        assert torch.equal(output(models[1]), expected[1]) and streamed(models[1], "model")


def test_a_limit_holds_on_a_card_that_has_more():
    expected = resident_output(model := transformer(0))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    fit(model, {0: 500 * MIB})
    assert all(torch.equal(output(model), expected) for _ in range(3)) and streamed(model, "model")
    assert torch.cuda.max_memory_reserved() - before <= 500 * MIB + PAGE * is_expandable()


def test_a_model_in_its_loader_s_one_allocation_adapts_to_a_larger_call(tmp_path):
    expected = resident_output(model := transformer(0), 16384)
    model.save_pretrained(tmp_path)
    with hard_cap(1300 * MIB):
        model = fit(type(model).from_pretrained(tmp_path, dtype=torch.bfloat16, device_map="cuda"))
        assert output(model).isfinite().all() and not streamed(model, "model")
        assert torch.equal(output(model, 16384), expected)
        assert streamed(model, "model") or is_expandable()  # With no gaps between segments, it just fits.
