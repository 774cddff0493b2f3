"""Gradients, and compiling a model whole."""

import copy

import peft
import pytest
import torch

from diffusers_omni_quant import fit, report
from tests.compatibility.subjects import draw
from tests.support.models import build, run

from .support import assert_same, load, streamed, tight

pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


def trainable():
    torch.manual_seed(0)
    model = build("flux2").requires_grad_(False).train()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    model.enable_gradient_checkpointing()
    return model


def loss_of(model, device):
    inputs = {"hidden_states": (1, 4, model.config.in_channels), "timestep": (1,), "guidance": (1,)}
    inputs |= {"encoder_hidden_states": (1, 4, model.config.joint_attention_dim), "img_ids": (4, 4), "txt_ids": (4, 4)}
    generator = torch.Generator().manual_seed(0)
    output = model(**{name: torch.rand(shape, generator=generator).to(device) for name, shape in inputs.items()})
    return output.sample.square().mean()


def test_a_single_model_trains_while_another_runs_between_its_two_passes(card, device):
    resident, model, other = trainable().to(device), trainable(), load()
    card.free = report(model).to_dict()["bytes"] + tight(other)[0]
    fit(model), fit(other)
    losses = [loss_of(each, device) for each in (resident, model)]
    draw(other)
    assert all(map(card.holds, model.parameters()))
    for loss in losses:
        loss.backward()
    pairs = [
        (a.grad, b.grad) for a, b in zip(resident.parameters(), model.parameters(), strict=True) if a.requires_grad
    ]
    assert pairs and all(torch.equal(*pair) for pair in pairs)
    del losses, loss
    draw(other)
    assert not all(map(card.holds, model.parameters()))


def test_a_backward_pass_through_a_streamed_model_says_why_it_cannot_be(device):
    model = trainable()
    loss = loss_of(fit(model, tight(model)), device)
    torch.testing.assert_close(loss, loss_of(trainable().to(device), device))
    with pytest.raises(RuntimeError, match="ran without gradients"):
        loss.backward()


def test_the_vae_of_a_streamed_pipeline_has_gradients(device):
    resident, pipeline = load().to(device), load()
    fit(pipeline, {0: 2 * tight(pipeline)[0]})
    latents = torch.randn(1, pipeline.vae.config.latent_channels, 2, 2, device=device, requires_grad=True)
    expected, actual = (
        torch.autograd.grad(each.vae.decode(latents).sample.sum(), latents) for each in (resident, pipeline)
    )
    torch.testing.assert_close(actual, expected)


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
    pipeline.vae.decode = torch.compile(pipeline.vae.decode, backend="eager", fullgraph=True)
    card.peak = 0
    assert_same(resident, pipeline, height=16, width=16)
    assert streamed(pipeline) and all(map(card.holds, pipeline.vae.parameters()))
