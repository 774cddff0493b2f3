"""Whatever a fused forward does not cover takes the stock one, and shows in the report."""

import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.transformers import transformer_flux2
from torch import nn

from diffusers_omni_quant import FP8Config, report
from diffusers_omni_quant.fusion import guard
from tests.support.models import inputs, relative_error, run

pytestmark = pytest.mark.usefixtures("fast_paths")


@pytest.fixture
def load(checkpoint, device):
    def load(family="flux2", **options):
        model_class, folder = checkpoint(family)
        config = FP8Config(activation_scheme="none", **options)
        return model_class.from_pretrained(folder, dtype=torch.float32, quantization_config=config).to(device)

    return load


def notes(model):
    return {block.name: block.note for block in report(model).components["model"].blocks if not block.fused}


@pytest.mark.parametrize("family", ["flux2", "qwen_image", "z_image", "mistral3", "qwen3"])
def test_the_installed_release_is_fused_and_agrees_with_stock(load, device, family):
    fused, stock = load(family), load(family, fused=False)
    assert relative_error(run(fused, family, device), run(stock, family, device)) < 1e-4
    assert notes(fused) == {}
    assert notes(stock) == {"": "fused=False"}


@pytest.mark.parametrize("family", ["mistral3", "qwen3"])
@torch.no_grad()
def test_a_fused_decoder_follows_padding_and_its_cache(load, device, family):
    tokens = inputs(family, device)["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, :5] = 0
    call = {"attention_mask": mask, "max_new_tokens": 3, "do_sample": False}
    call |= {"output_logits": True, "return_dict_in_generate": True}
    fused, stock = load(family), load(family, fused=False)
    actual, expected = (torch.stack(model.generate(input_ids=tokens, **call).logits) for model in (fused, stock))
    assert relative_error(actual, expected) < 1e-4
    assert notes(fused) == {}


@torch.no_grad()
def test_a_decoder_still_gives_attention_weights_and_calls_the_user_s_hooks(load, device):
    model, call, seen = load("qwen3"), inputs("qwen3", device), []
    with model.model.layers[0].self_attn.register_forward_hook(lambda *args: seen.append(1)):
        model(**call)
    assert seen == [1]
    model.set_attn_implementation("eager")
    assert len(model(**call, output_attentions=True).attentions) == len(model.model.layers)
    assert all("eager" in note for note in notes(model).values())


def test_a_decoder_with_another_activation_keeps_it(checkpoint, device):
    model_class, folder = checkpoint("qwen3", hidden_act="relu")
    fused, stock = (
        model_class.from_pretrained(folder, quantization_config=FP8Config(fused=fused)).to(device)
        for fused in (True, False)
    )
    assert torch.equal(run(fused, "qwen3", device), run(stock, "qwen3", device))
    assert set(notes(fused).values()) == {"the activation is ReLU"}


class Doubling(transformer_flux2.Flux2AttnProcessor):
    def __call__(self, *args, **kwargs):
        return [2 * out for out in super().__call__(*args, **kwargs)]


def replace_forward(block):
    block.ff.forward = lambda x: x


CHANGES = {
    "attention processor Doubling": lambda block: block.attn.set_processor(Doubling()),
    "hooks on inner modules": lambda block: block.attn.to_q.register_forward_hook(lambda module, args, out: -out),
    "hooks on inner": replace_forward,
    "norm1 was replaced": lambda block: setattr(block, "norm1", nn.Identity()),
    "wrapped in Sequential": lambda block: setattr(block.attn, "to_v", nn.Sequential(block.attn.to_v, nn.ReLU())),
}


@pytest.mark.parametrize("note", CHANGES)
def test_a_changed_block_runs_as_the_user_changed_it(load, device, note):
    fused, stock = load(), load(fused=False)
    before = run(fused, "flux2", device)
    for model in (fused, stock):
        CHANGES[note](model.transformer_blocks[1])
    after = run(fused, "flux2", device)
    assert relative_error(after, run(stock, "flux2", device)) < relative_error(after, before) / 50
    assert list(notes(fused)) == ["transformer_blocks.1"]
    assert note in notes(fused)["transformer_blocks.1"]


def test_removing_a_hook_brings_fusion_back(load):
    model = load()
    with model.transformer_blocks[0].norm1.register_forward_hook(lambda *args: None):
        assert notes(model)
    assert not notes(model)


def test_a_model_that_is_not_frozen_takes_the_stock_forward(load, device):
    model, call = load(), inputs("flux2", device)
    call["hidden_states"].requires_grad_()
    model(**call).sample.sum().backward()
    assert call["hidden_states"].grad.any()
    assert set(notes(model).values()) == {"a norm's weight needs a gradient"}


@pytest.mark.filterwarnings("ignore:Running unfused")
def test_a_release_that_changed_the_block_is_not_fused(load, device, monkeypatch):
    def forward(self, x):
        return x.chunk(2, -1)[0]

    monkeypatch.setattr(transformer_flux2.Flux2SwiGLU, "forward", forward)
    model = load()
    assert torch.equal(run(model, "flux2", device), run(load(fused=False), "flux2", device))
    assert len(notes(model)) == 4
    assert all("this release" in note for note in notes(model).values())


def test_the_user_s_attention_backend_holds(load, device, monkeypatch):
    backends, name = (
        attention_dispatch._AttentionBackendRegistry._backends,
        attention_dispatch.AttentionBackendName._NATIVE_MATH,
    )
    calls, math = [], backends[name]
    monkeypatch.setitem(backends, name, lambda **kwargs: calls.append(1) or math(**kwargs))
    model = load()
    for processor in model.attn_processors.values():
        processor._attention_backend = name
    run(model, "flux2", device)
    assert (len(calls), notes(model)) == (4, {})


def as_in_a_new_release(monkeypatch, change):
    block = transformer_flux2.Flux2TransformerBlock
    stock = block.forward

    def forward(self, hidden_states, **arguments):
        text, image = stock(self, hidden_states, **arguments)
        return text, change(image, hidden_states)

    monkeypatch.setattr(block, "forward", forward)
    monkeypatch.setattr(guard, "fingerprint", lambda *_: "unknown")
    guard.warn_once.cache_clear()


def test_a_harmless_change_to_a_block_keeps_it_fused(load, device, monkeypatch, recwarn):
    expected = run(load(), "flux2", device)
    as_in_a_new_release(monkeypatch, lambda out, x: out.clone())
    model = load()
    assert all(torch.equal(run(model, "flux2", device), expected) for _ in range(2))
    assert notes(model) == {} and not [each for each in recwarn if "unfused" in str(each.message)]


def test_a_real_change_to_what_a_block_adds_is_followed_with_one_warning(load, device, monkeypatch):
    as_in_a_new_release(monkeypatch, lambda out, x: x + (out - x) * 1.3)
    model = load()
    with pytest.warns(UserWarning, match="Running unfused") as caught:
        actual = run(model, "flux2", device)
    assert len(caught) == 1 and relative_error(actual, run(load(fused=False), "flux2", device)) < 1e-5
    assert notes(model) and all(n.startswith("transformer_blocks") and "else" in t for n, t in notes(model).items())
