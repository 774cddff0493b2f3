"""The rest of the matrix is float32. In bfloat16 the products add the bias and write their output themselves."""

import copy

import pytest
import torch

from tests.support.models import relative_error

from .subjects import MODES, ROUNDED, offload

CASES = [
    ("flux2", "int8"),
    ("mistral3", "fp8"),
    pytest.param(("flux2", "gguf_fp8"), marks=pytest.mark.gpu),
    pytest.param(("mistral3", "gguf_int8"), marks=pytest.mark.gpu),
]


@pytest.fixture(params=CASES, ids="-".join)
def subject(request, make_subject):
    return make_subject(*request.param, dtype=torch.bfloat16)


def checked(subject, model=None):
    return subject.check(model, dtype=torch.bfloat16)


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode.values[0].startswith(("model", "block"))])
def test_offload_changes_nothing(subject, mode, tmp_path):
    resident = checked(subject)
    offload(subject.model, mode, subject.device, tmp_path)
    for _ in range(2):
        assert torch.equal(checked(subject), resident)


def test_an_adapter_comes_and_goes(subject):
    plain = checked(subject)
    subject.load_lora()
    assert relative_error(plain, checked(subject)) > 2 * ROUNDED
    subject.each_pipeline("unload_lora_weights")
    assert torch.equal(checked(subject), plain)


def test_copies_give_the_same_output(subject, tmp_path):
    expected = checked(subject)
    subject.model.save_pretrained(tmp_path)
    reloaded = type(subject.model).from_pretrained(tmp_path, dtype=torch.bfloat16).to(subject.device)
    for model in (copy.deepcopy(subject.model), reloaded):
        assert torch.equal(checked(subject, model), expected)


@pytest.mark.gpu
def test_inductor(subject):
    torch.compiler.reset()
    checked(subject)
    if subject.is_encoder:
        subject.model.compile(fullgraph=True)
    else:  # Compiled whole, FLUX.2 rounds `timestep * 1000` differently from the eager twin.
        subject.model.compile_repeated_blocks(fullgraph=True)
    checked(subject)
