"""`attention="int8"` runs where it covers the call, and the report names whatever else runs."""

from pathlib import Path

import pytest
import torch

from diffusers_omni_quant import FP8Config, INT8Config, report
from diffusers_omni_quant.common.errors import InputError
from diffusers_omni_quant.fusion import attention
from diffusers_omni_quant.kernels import runtime
from diffusers_omni_quant.kernels.attention import HOPPER_FORM
from tests.support.models import relative_error, run

pytestmark = pytest.mark.usefixtures("fast_paths")


@pytest.fixture
def load(checkpoint, device, monkeypatch):
    monkeypatch.setattr(attention, "FEWEST_TOKENS", 10)

    def load(family, attention="int8", **changes):
        model_class, folder = checkpoint(family, **changes)
        config = FP8Config(activation_scheme="none", attention=attention)
        return model_class.from_pretrained(folder, dtype=torch.float32, quantization_config=config).to(device)

    return load


def notes(model):
    return {block.note for block in report(model).components["model"].blocks}


@pytest.mark.parametrize("family", ["flux2", "flux1", "qwen_image", "z_image"])
def test_it_changes_the_output_a_little(load, device, family):
    model = load(family)
    assert 1e-5 < relative_error(run(model, family, device), run(load(family, None), family, device)) < 0.02
    assert all(note.startswith("8-bit attention in") for note in notes(model))


def test_a_short_prompt_s_keys_take_the_host_s_attention(load, device):
    run(model := load("wan"), "wan", device)
    assert notes(model) == {
        "8-bit attention in attn1; the stock attention in attn2: there are under 10 queries or keys"
    }


def test_a_chosen_backend_holds(load, device):
    model, plain = load("flux2"), load("flux2", None)
    for processor in (*model.attn_processors.values(), *plain.attn_processors.values()):
        processor._attention_backend = "_native_math"
    assert torch.equal(run(model, "flux2", device), run(plain, "flux2", device))
    assert notes(model) == {"the stock attention in attn: a backend was chosen"}


def test_another_head_size_takes_the_host_s_attention(load, device):
    run(model := load("flux2", attention_head_dim=32, axes_dims_rope=(8, 8, 8, 8)), "flux2", device)
    assert notes(model) == {"the stock attention in attn: the head size is not 64 or 128"}


def test_the_report_says_when_the_hopper_form_did_not_build(load, monkeypatch):
    monkeypatch.setattr(runtime, "_failures", {})
    with pytest.warns(UserWarning, match="slower path"):
        runtime.note_failure(HOPPER_FORM, ImportError("no Gluon"))
    (note,) = notes(load("flux2"))
    assert "portable form" in note and "no Gluon" in note


def test_it_is_saved_with_the_model(load, device, tmp_path):
    (model := load("flux2")).save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path, dtype=torch.float32).to(device)
    assert torch.equal(run(again, "flux2", device), run(model, "flux2", device))
    assert notes(again) == {"8-bit attention in attn"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"attention": "sage"}, "Unknown attention"), ({"attention": "int8", "fused": False}, "fused=False")],
)
def test_a_setting_that_cannot_hold_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        INT8Config(**options)


@pytest.mark.download
@torch.no_grad()
def test_every_layer_of_two_trained_models(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks")
    import measure_attention

    for name, layers in measure_attention.trained_tensors():
        assert measure_attention.least_cosine(layers, torch.float8_e4m3fn) >= 0.999, name
