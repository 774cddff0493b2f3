"""A streamed model has the gradients of the resident one."""

import copy
import gc

import diffusers
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from diffusers_omni_quant import fit, quantize, report
from diffusers_omni_quant.placement import streamed_bytes
from tests.compatibility.subjects import draw
from tests.support.models import build, inputs, main_output
from tests.training import support as training

from .support import adapted, load, streamed, tight
from .test_changes import sdxl

pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


@pytest.fixture(autouse=True)
def _same_bits():
    """Some of the GPU's attention kernels add their gradients in any order."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield


def pair(device, name="flux2", spec=None, room=2, **changes):
    """A resident model with an adapter, and its streamed copy."""
    model = build(name, **changes)
    model = adapted(quantize(model, spec) if spec else model)
    return copy.deepcopy(model).to(device), fit(model, {0: int(room * tight(model)[0])})


def loss_of(model, device, name="flux2", **changes):
    return main_output(model(**inputs(name, device, side=2) | changes)).square().mean()


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def assert_same_gradients(resident, model):
    expected = gradients(resident)
    assert any(each.any() for each in expected.values())
    torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)


CHECKPOINTS = {
    "its own": lambda model: model.enable_gradient_checkpointing(),
    "reentrant": lambda model: model.enable_gradient_checkpointing(
        lambda block, x, *args: checkpoint(block, x.requires_grad_(), *args, use_reentrant=True)
    ),
    "none": lambda model: setattr(model, "_supports_gradient_checkpointing", False),
}


@pytest.mark.parametrize(
    ("name", "spec", "checkpoints"),
    [
        ("flux2", None, "its own"),
        ("flux2", None, "none"),
        ("flux2", "Q8_0", "none"),
        ("wan", None, "reentrant"),
    ],
)
def test_gradients_are_the_resident_ones(device, name, spec, checkpoints):
    models = pair(device, name, spec, room=1.3)
    for model in models:
        CHECKPOINTS[checkpoints](model)
        for _ in range(2):
            loss_of(model, device, name).backward()
    assert_same_gradients(*models)
    assert streamed_bytes(models[1])


@pytest.mark.slow
@pytest.mark.parametrize("case", training.CASES)
def test_each_family_s_fused_blocks(device, case):
    resident, model = (training.adapted(case, "int8", each) for each in (device, "cpu"))
    fit(model, {0: tight(model)[0] + 4 * sum(each.nbytes for each in training.trained(model).values())})
    torch.testing.assert_close(*(training.gradients(each, case, device) for each in (model, resident)))
    assert streamed_bytes(model)


@pytest.mark.slow
def test_compiled_blocks(device):
    torch.compiler.reset()
    models = pair(device, num_layers=0, num_single_layers=4, room=1.5)
    for model in models:
        model.compile_repeated_blocks(backend="aot_eager")
        loss_of(model, device).backward()
    torch.testing.assert_close(*map(gradients, models))
    assert streamed_bytes(models[1])


def test_a_second_derivative_is_refused(device):
    _, model = pair(device)
    with pytest.raises(RuntimeError, match="streamed model has no second derivative"):
        torch.autograd.grad(
            loss_of(model, device), model.transformer_blocks[0].attn.to_q.lora_A.default.weight, create_graph=True
        )


def test_checkpointing_is_turned_on_only_for_a_model_that_would_be_streamed(device):
    resident, model = pair(device)
    runs = []
    model.transformer_blocks[0].register_forward_pre_hook(lambda *_: runs.append(1))
    for each in (resident, model):
        loss_of(each, device).backward()
    assert_same_gradients(resident, model)
    assert len(runs) == 2 and "gradient checkpointing" in report(model).components["model"].note
    loss_of(fit(model), device).backward()
    assert len(runs) == 3 and not report(model).components["model"].note


def test_a_call_s_lora_scale_holds_in_the_backward_pass(device):
    models = pair(device)
    for model in models:
        loss_of(model, device, joint_attention_kwargs={"scale": 0.5}).backward()
    assert_same_gradients(*models)


def test_each_pass_fetches_each_block_once_and_ahead_of_its_use(card, device):
    _, model = pair(device, num_layers=0, num_single_layers=12, room=2.2)
    loss_of(model, device).backward()
    before, seen = card.uploaded, []
    for block in model.single_transformer_blocks:
        block.register_forward_pre_hook(lambda *_: seen.append(card.uploaded))
    loss_of(model, device).backward()
    size = sum(each.nbytes for each in block.parameters() if not each.requires_grad)
    assert len(seen) == 24 and size * 12 < card.uploaded - before <= 2 * streamed_bytes(model)
    # The last block of each pass is on its way when the one before it starts.
    assert seen[11] - seen[10] < size and seen[23] - seen[22] < size


def test_a_unet_checkpoints_inside_its_parts(device):
    resident, model = adapted(sdxl().unet.float()).to(device), adapted(sdxl().unet.float())
    fit(model, {0: tight(model)[0] + 300_000})
    sample, text, pooled, sizes = (torch.randn(1, *each).to(device) for each in ((4, 8, 8), (4, 64), (32,), (6,)))
    for each in (resident, model):
        each(sample, 1, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes})[0].mean().backward()
    torch.testing.assert_close(gradients(model), gradients(resident))
    assert streamed_bytes(model)


def test_an_input_has_gradients_through_a_frozen_encoder(device):
    model = build("qwen3").requires_grad_(False)
    embeddings = torch.randn(1, 4, 256, device=device, requires_grad=True)
    expected, actual = (
        torch.autograd.grad(each(inputs_embeds=embeddings).logits.square().sum(), embeddings)
        for each in (copy.deepcopy(model).to(device), fit(model, tight(model)))
    )
    assert torch.equal(*actual, *expected) and streamed_bytes(model)


def test_other_calls_may_come_between_the_two_passes(card, device):
    """As in preference training, which has two graphs and a pass without the adapter."""
    (resident, model), other = pair(device), load()
    card.free = card.allocated() + tight(model)[0] + tight(other)[0]
    fit(other)
    for each in (resident, model):
        each.enable_gradient_checkpointing()
        loss = loss_of(each, device) - loss_of(each, device, timestep=torch.ones(2, device=device))
        each.disable_adapters()
        with torch.no_grad():
            loss_of(each, device)
        draw(other)
        each.enable_adapters()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(resident, model)


def test_a_whole_model_stays_until_its_backward_pass_and_no_longer(card, device):
    (resident, model), other = pair(device), load()
    fit(model), fit(other)
    losses = [loss_of(each, device) for each in (resident, model)]
    card.free = report(model).to_dict()["bytes"] + tight(other)[0]
    draw(fit(other))
    assert all(map(card.holds, model.parameters()))
    for loss in losses:
        loss.backward()
    assert_same_gradients(resident, model)
    card.free = report(other).to_dict()["bytes"]
    draw(fit(other))
    assert not all(map(card.holds, model.parameters()))


def test_an_interrupted_backward_pass_leaves_the_model_usable(device):
    def interrupt(gradient):
        raise KeyboardInterrupt

    resident, model = pair(device)
    weight = model.transformer_blocks[1].attn.to_q.lora_A.default.weight
    with weight.register_hook(interrupt), pytest.raises(KeyboardInterrupt):
        loss_of(model, device).backward()
    for each in (resident, model):
        each.zero_grad()
        loss_of(each, device).backward()
    assert_same_gradients(resident, model)


def test_a_loss_that_is_kept_does_not_keep_a_deleted_model(card, device):
    _, model = pair(device)
    (loss := loss_of(model, device)).backward()
    adapter = sum(each.nbytes for each in gradients(model).values())
    del model
    gc.collect()
    assert loss.grad_fn and card.allocated() <= adapter and not card.pinned


def test_one_checkpoint_may_span_several_parts(device):
    class Stack(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(64, 64) for _ in range(8))

        def forward(self, x):
            return checkpoint(torch.nn.Sequential(*self.layers), x, use_reentrant=False)

    model, x = Stack().requires_grad_(False), torch.randn(1, 2, 64, device=device, requires_grad=True)
    expected = torch.autograd.grad(copy.deepcopy(model).to(device)(x).sum(), x)
    assert torch.equal(*torch.autograd.grad(fit(model, {0: 50_000})(x).sum(), x), *expected) and streamed_bytes(model)


def test_a_controlnet_is_trained_through_a_streamed_transformer(device):
    def gradients_with(place):
        transformer = build("flux1", num_layers=3).requires_grad_(False)
        sizes = {key: transformer.config[key] for key in ("num_attention_heads", "joint_attention_dim")}
        control = diffusers.FluxControlNetModel(num_layers=1, num_single_layers=0, pooled_projection_dim=32, **sizes)
        models = dict.fromkeys(("scheduler", "vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
        place(diffusers.FluxControlNetPipeline(transformer=transformer, controlnet=control, **models))
        optimizer, call = torch.optim.SGD(control.parameters(), 0.1), inputs("flux1", device, side=2)
        for _ in range(2):
            samples = control(controlnet_cond=call["hidden_states"], **call | {"guidance": None})[0]
            transformer(controlnet_block_samples=samples, **call)[0].square().mean().backward()
            optimizer.step()
        return {name: each for name, each in gradients(control).items() if each is not None}, transformer

    expected, _ = gradients_with(lambda pipeline: pipeline.to(device))
    actual, transformer = gradients_with(lambda pipeline: fit(pipeline, {0: 64 * 2**20}))
    torch.testing.assert_close(actual, expected)
    assert streamed_bytes(transformer)


def test_a_weight_that_changes_between_the_two_passes_is_noticed(device):
    _, model = pair(device)
    CHECKPOINTS["none"](model)
    loss = loss_of(model, device)
    model.transformer_blocks[1].attn.to_k.weight.mul_(2)
    with pytest.raises(RuntimeError, match="has been changed"):
        loss.backward()


def test_a_streamed_model_that_is_not_frozen_says_so(device):
    model = build("flux2").train()
    loss = loss_of(fit(model, tight(model)), device)
    torch.testing.assert_close(loss, loss_of(build("flux2").to(device), device))
    with pytest.raises(RuntimeError, match=r"ran without gradients.*requires_grad_\(False\)"):
        loss.backward()
    with pytest.raises(ValueError, match="Train an adapter"):
        torch.optim.SGD(model.parameters())


def test_the_vae_of_a_streamed_pipeline_has_gradients(device):
    resident, pipeline = load().to(device), load()
    fit(pipeline, {0: 2 * tight(pipeline)[0]})
    latents = torch.randn(1, pipeline.vae.config.latent_channels, 2, 2, device=device, requires_grad=True)
    expected, actual = (
        torch.autograd.grad(each.vae.decode(latents).sample.sum(), latents) for each in (resident, pipeline)
    )
    torch.testing.assert_close(actual, expected)
    assert streamed(pipeline)
