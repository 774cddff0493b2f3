"""Compiling a placed model whole."""

import copy

import pytest
import torch

from diffusers_omni_quant import fit
from tests.support.models import build, run

from .support import assert_same, load, streamed, tight

pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_compiles_whole_until_it_is_streamed(card, device, in_place):
    def backend(graph, inputs):
        return lambda *arguments: (len(inputs) > 1 and calls.append(1)) or graph(*arguments)

    torch.compiler.reset()
    model, calls = build("flux2", num_layers=1), []
    expected, options = run(copy.deepcopy(model).to(device), "flux2", device), {"backend": backend, "fullgraph": True}
    compiled = fit(model).compile(**options) or model if in_place else torch.compile(fit(model), **options)
    assert torch.equal(run(compiled, "flux2", device), expected) and calls == [1]
    fit(model, tight(model))
    with pytest.warns(UserWarning, match="runs uncompiled"):
        assert torch.equal(run(compiled, "flux2", device), expected) and calls == [1]
    fit(model)
    assert torch.equal(run(compiled, "flux2", device), expected) and calls == [1, 1]


def test_a_compiled_decode_still_gets_its_turn(card, device):
    torch.compiler.reset()
    resident, pipeline = load().to(device), load()
    fit(pipeline, tight(pipeline))
    for each in (resident, pipeline):
        each.vae.decode = torch.compile(each.vae.decode, backend="eager", fullgraph=True)
    assert_same(resident, pipeline, height=16, width=16)
    assert streamed(pipeline) and all(map(card.holds, pipeline.vae.parameters()))
