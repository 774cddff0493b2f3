import functools

import pytest
import torch

from tests.support.models import build

from .subjects import BACKENDS, Subject, twin_of

# Each library meets each forward, each backend is there, and the exact one checks both libraries tightly.
MATRIX = [
    ("flux2", "gguf", "fused"),
    ("flux2", "int8", "fused"),
    ("flux2", "gguf_fp8", "stock"),
    ("mistral3", "gguf", "stock"),
    ("mistral3", "fp8", "fused"),
    ("mistral3", "gguf_int8", "fused"),
]
_SIZES = {"flux2": {"num_layers": 1}, "mistral3": {"num_hidden_layers": 2}, "qwen3": {"num_hidden_layers": 2}}


@pytest.fixture(autouse=True)
def _as_on_a_gpu(fast_paths, offloading):
    pass


@pytest.fixture(scope="session")
def loud_checkpoint(tmp_path_factory):
    """Like `checkpoint`, with the blocks' gates opened: as initialized, blocks add too little to show an error."""

    @functools.cache
    def save(name, **changes):
        model, folder = build(name, **_SIZES.get(name, {}) | changes), tmp_path_factory.mktemp(name)
        for key, parameter in model.named_parameters():
            if "stream_modulation" in key or "_mod.1.weight" in key:
                parameter.data *= 16
        torch.nn.Module.to(model, torch.bfloat16).save_pretrained(folder)
        return type(model), folder

    return save


@pytest.fixture(scope="session")
def _originals():
    return {}


@pytest.fixture
def make_subject(loud_checkpoint, _originals, device):
    """Each subject is quantized once, and every test gets a copy."""

    def make(name, backend, fused=True, dtype=torch.float32):
        key = name, backend, fused, dtype
        if key not in _originals:
            model_class, folder = loud_checkpoint(name)
            config = BACKENDS[backend](fused=fused)
            model = model_class.from_pretrained(folder, dtype=dtype, quantization_config=config).to(device)
            _originals[key] = Subject(name, backend, fused, device, model, twin_of(model, folder))
        return _originals[key].copy()

    return make


@pytest.fixture(params=MATRIX, ids="-".join)
def subject(request, make_subject):
    name, backend, forward = request.param
    return make_subject(name, backend, forward == "fused")


@pytest.fixture(params=[case for case in MATRIX if case[0] == "flux2"], ids="-".join)
def transformer(request, make_subject):
    """The part of the matrix for what only diffusers models have."""
    name, backend, forward = request.param
    return make_subject(name, backend, forward == "fused")
