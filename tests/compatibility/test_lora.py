import copy

import diffusers
import peft
import pytest
import torch
import transformers

from diffusers_omni_quant import FP8Config
from diffusers_omni_quant.layers import packed_layers
from tests.support.models import inputs, main_output, relative_error

from .subjects import EXACT, ROUNDED, load_miniature, lora_weights, prefixed, twin_of


def test_adapters_load_mix_switch_off_and_unload(subject):
    plain = subject.check()
    subject.load_lora("a")
    first = subject.check(unlike=plain)
    subject.load_lora("b", seed=2, rank=8)
    subject.each_pipeline("set_adapters", ["a", "b"], [1.0, 1.0])
    both = subject.check(unlike=first)
    subject.each_pipeline("set_adapters", ["a", "b"], [0.3, -0.7])
    subject.check(unlike=both)
    subject.check_fused()

    subject.each_pipeline("disable_lora")
    assert torch.equal(subject.run(), plain)
    subject.each_pipeline("enable_lora")
    subject.each_pipeline("delete_adapters", "b")
    subject.each_pipeline("set_adapters", "a", 1.0)
    assert torch.equal(subject.run(), first)
    subject.each_pipeline("unload_lora_weights")
    assert torch.equal(subject.run(), plain)


def test_the_scale_of_one_call(transformer):
    transformer.load_lora()
    full, arguments = transformer.run(), inputs("flux2", transformer.device)
    with torch.no_grad():
        actual, expected = (m(**arguments, joint_attention_kwargs={"scale": 0.25})[0] for m in transformer.both)
    assert relative_error(actual, expected) < transformer.tolerance
    assert relative_error(full, expected) > 2 * ROUNDED
    transformer.check_fused()


def test_hot_swapping(subject):
    subject.load_lora()
    first = subject.run()
    subject.load_lora(seed=2, hotswap=True)
    subject.check(unlike=first)


def test_fusing_keeps_the_effect_and_unfusing_is_exact(subject):
    plain = subject.run()
    weights = {name: layer.dense_weight() for name, layer in packed_layers(subject.model).items()}
    subject.load_lora()
    unfused = subject.run()
    subject.each_pipeline("fuse_lora", safe_fusing=True)
    assert relative_error(subject.check(unlike=plain), unfused) < subject.tolerance
    subject.check_fused()

    subject.each_pipeline("unfuse_lora")
    assert torch.equal(subject.run(), unfused)
    subject.each_pipeline("unload_lora_weights")
    assert all(torch.equal(layer.dense_weight(), weights[name]) for name, layer in packed_layers(subject.model).items())


def test_fused_adapters_outlive_unloading_and_dequantizing(subject):
    previous = subject.run()
    for seed, scale in ((1, 0.7), (2, 1.0)):
        subject.load_lora(f"style{seed}", seed)
        subject.each_pipeline("fuse_lora", lora_scale=scale)
        subject.each_pipeline("unload_lora_weights")
        previous = subject.check(unlike=previous)
    subject.model.dequantize()
    assert relative_error(subject.run(), subject.run(subject.twin)) < EXACT


@pytest.mark.parametrize("backend", ["fp8", "int8", "gguf", "gguf_int8"])
def test_a_fused_adapter_far_below_one_quantization_step_keeps_its_effect(make_subject, device, backend):
    subject = make_subject("flux2", backend)
    x = torch.randn(200, 256, device=device)

    @torch.no_grad()
    def outputs():
        return [model.transformer_blocks[0].attn.to_q(x) for model in subject.both]

    before = outputs()
    subject.load_lora(strength=1e-3)
    subject.each_pipeline("fuse_lora")
    subject.each_pipeline("unload_lora_weights")
    actual, expected = (after - plain for after, plain in zip(outputs(), before, strict=True))
    # An 8-bit product rounds an adapter as it rounds its own operands, whatever the adapter's strength.
    assert relative_error(actual, expected) < (0.06 if backend == "fp8" else 0.02)


def test_gradients_reach_adapters_through_frozen_layers(subject):
    subject.load_lora()
    gradients = []
    for model in subject.both:
        adapters = [p for name, p in model.requires_grad_(False).named_parameters() if "lora_" in name]
        for parameter in adapters:
            parameter.requires_grad_()
        if not subject.is_encoder:
            model.enable_gradient_checkpointing()
        model.train()
        out = main_output(model(**inputs(subject.name, subject.device)))
        (out * torch.linspace(-1, 1, out.numel(), device=out.device).view_as(out)).sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in adapters]))
    assert relative_error(*gradients) < 2 * subject.tolerance


def test_a_new_adapter_trains(make_subject, device):
    model = make_subject("flux2", "gguf").model.to(torch.bfloat16).requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_v", "linear_out"]))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    losses = []
    for _ in range(5):
        loss = model(**inputs("flux2", device, torch.bfloat16, batch=1, side=2))[0].float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


def test_dora_runs_unfused_and_refuses_to_fuse(make_subject):
    subject = make_subject("flux2", "gguf")
    plain = subject.run()
    for model in subject.both:
        torch.manual_seed(0)
        targets = ["to_q", "to_v", "to_qkv_mlp_proj"]
        model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, use_dora=True, init_lora_weights=False))
    subject.check(unlike=plain)
    with pytest.raises(ValueError, match="not plain LoRA"):
        subject.model.fuse_lora()


def test_lokr_runs_unfused_and_refuses_to_fuse(make_subject):
    subject = make_subject("flux2", "gguf")
    for model in subject.both:
        torch.manual_seed(0)
        model.add_adapter(peft.LoKrConfig(r=4, target_modules=["to_q"], init_weights=False))
    subject.check()
    with pytest.raises(RuntimeError, match="dequantize"):
        subject.model.fuse_lora()


def test_an_adapters_bias_fuses_and_unfuses(make_subject):
    subject = make_subject("qwen_image", "gguf")
    for model in subject.both:
        torch.manual_seed(0)
        model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_v"], lora_bias=True, init_lora_weights=False))
    unfused = subject.check()
    subject.model.fuse_lora()
    subject.check()
    subject.model.unfuse_lora()
    assert torch.equal(subject.run(), unfused)


def test_a_broken_adapter_is_not_fused(make_subject):
    subject = make_subject("flux2", "fp8")
    subject.load_lora(strength=float("nan"))
    with pytest.raises(ValueError, match="not finite"):
        subject.model.fuse_lora(safe_fusing=True)


def test_flux1_loads_adapters_into_its_transformer_and_clip(make_subject, device, tmp_path):
    """Its loader reads the shapes of the model's weights, in search of adapters that widen a layer."""
    subject = make_subject("flux1", "gguf")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(**sizes, vocab_size=64, bos_token_id=1, eos_token_id=2)
    transformers.CLIPTextModel(config).save_pretrained(tmp_path)
    clip = transformers.CLIPTextModel.from_pretrained(tmp_path, quantization_config=FP8Config(None, "none")).to(device)
    clips, tokens = (clip, twin_of(clip, tmp_path)), torch.arange(3, 11, device=device)[None]
    plain, plain_text = subject.run(), clip(tokens)[0]

    weights = prefixed("transformer", lora_weights(subject.model, strength=4))
    weights |= prefixed("text_encoder", lora_weights(clip))
    for transformer, encoder in zip(subject.both, clips, strict=True):
        absent = dict.fromkeys(("scheduler", "vae", "tokenizer", "text_encoder_2", "tokenizer_2"))
        pipeline = diffusers.FluxPipeline(transformer=transformer, text_encoder=encoder, **absent)
        pipeline.load_lora_weights(dict(weights))
        pipeline.fuse_lora(components=["transformer", "text_encoder"])
        pipeline.unload_lora_weights()
    subject.check(unlike=plain)
    actual, expected = (encoder(tokens)[0] for encoder in clips)
    assert relative_error(actual, expected) < EXACT < 0.1 < relative_error(plain_text, expected)


@pytest.mark.parametrize("kind", [peft.LoKrConfig, peft.LoraConfig])
def test_an_adapter_on_a_fused_qkv(make_subject, kind):
    subject = make_subject("flux2", "gguf")
    plain, start = subject.run(), {"init_weights" if kind is peft.LoKrConfig else "init_lora_weights": False}
    for model in subject.both:
        model.fuse_qkv_projections()
        torch.manual_seed(0)
        model.add_adapter(kind(r=4, target_modules=["to_qkv", "to_added_qkv"], **start))
    assert relative_error(subject.check(), plain) > 10 * EXACT
    if kind is peft.LoKrConfig:
        subject.model.dequantize()
    subject.model.fuse_lora()
    subject.model.unload_lora()
    subject.check()


@pytest.mark.parametrize("name", ["flux2", "mistral3"])
@pytest.mark.parametrize("earlier", [False, True])
def test_a_failed_adapter_load_leaves_the_model_as_it_was(make_subject, name, earlier, monkeypatch):
    subject, update = make_subject(name, "gguf"), peft.tuners.lora.LoraLayer.update_layer
    if earlier:
        subject.load_lora("earlier")
    before, calls = subject.run(), iter(range(3))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(
            peft.tuners.lora.LoraLayer, "update_layer", lambda *args, **kwargs: (next(calls), update(*args, **kwargs))
        )
        subject.load_lora("broken", seed=2)
    assert not any(parameter.is_meta for parameter in subject.model.parameters())
    assert torch.equal(subject.run(), before)
    subject.load_lora("broken", seed=2)
    subject.check(unlike=before)


@pytest.mark.parametrize("failure", ["load", "fuse"])
def test_a_failure_changes_no_bit_of_the_dense_layers_in_bfloat16(failure):
    pipe = load_miniature("gguf", dtype=torch.bfloat16)
    weights = lora_weights(model := pipe.transformer)
    for name in ("x_embedder", "proj_out"):
        rows, columns = (layer := model.get_submodule(name)).weight.shape
        assert type(layer) is torch.nn.Linear
        weights |= {f"{name}.lora_A.weight": torch.randn(4, columns), f"{name}.lora_B.weight": torch.randn(rows, 4)}
    plain, last = model.x_embedder.weight.clone(), "proj_out.lora_B.weight"
    pipe.load_lora_weights(prefixed("transformer", weights), "a")
    if failure == "load":
        pipe.fuse_lora()
        assert not torch.equal(model.x_embedder.weight, plain)
    else:
        model.proj_out.lora_B["a"].weight.data[0] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((RuntimeError, ValueError)):
        if failure == "load":
            pipe.load_lora_weights(prefixed("transformer", weights | {last: weights[last][1:]}), "b")
        else:
            pipe.fuse_lora(safe_fusing=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
