"""`attention="sparse"` in models and pipelines: which calls are sparse, over which tokens, and what the report says."""

import copy
import pickle
from unittest import mock

import diffusers
import pytest
import torch
from peft import LoraConfig

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config, fit, pipeline_config, quantize, report
from diffusers_omni_quant.cli import options
from diffusers_omni_quant.common.errors import InputError
from diffusers_omni_quant.fusion import attention, sparsity
from diffusers_omni_quant.kernels.attention import sparse_attention
from examples.benchmarks.random_calls import Sizes, call_for
from tests.fusion import families
from tests.placement.support import streamed, tight
from tests.support import simulated_gpu
from tests.support.models import build, inputs, relative_error
from tests.support.pipelines import build_pipeline, picture

pytestmark = pytest.mark.usefixtures("fast_paths")
SPARSE = "sparse attention in {}, of density 0.2 after the first fifth of the steps"


@pytest.fixture(autouse=True)
def sparse_calls(monkeypatch):
    monkeypatch.setattr(attention, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(sparsity, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(attention, "sparse_attention", watched := mock.Mock(wraps=attention.sparse_attention))
    with torch.no_grad():
        yield watched


def quantized(model, device, attention="sparse", **settings):
    return quantize(model, FP8Config(activation_scheme="none", attention=attention, **settings)).to(device)


def notes(model):
    return [block.note for block in report(model).components["model"].blocks]


def video_of(sparse_calls):
    return ["".join(".v"[each] for each in sample) for sample in sparse_calls.call_args.args[6].tolist()]


def given_frame(call):
    return {"timestep": 500.0 * (torch.arange(32).to(call["timestep"]) >= 16).expand(2, -1)}


def with_a_reference(call):
    return {
        "img_ids": call["img_ids"].index_fill(1, torch.tensor([0]).to(call["img_ids"]), 0)
        + (torch.arange(16) >= 12)[:, None].to(call["img_ids"])
    }


def with_a_given_row(call):
    return {"timestep_indices": call["timestep_indices"].index_fill(0, call["video_indices"][:5], 1)}


@pytest.mark.parametrize(
    ("case", "change", "video"),
    [
        ("wan", None, "v" * 32),
        ("vace", None, "v" * 32),
        ("wan", given_frame, "." * 16 + "v" * 16),
        ("ltx2", None, "v" * 32),
        ("ltx2.3", given_frame, "." * 16 + "v" * 16),
        ("minimax_h3", with_a_given_row, "." * 5 + "v" * 27 + "." * 22),
        ("flux1", with_a_reference, "." * 6 + "v" * 12 + "." * 4),
        ("chroma", with_a_reference, "." * 6 + "v" * 12 + "." * 4),
        ("flux3", None, "." * 6 + "v" * 16 + "." * 5),
        ("krea2", None, "." * 6 + "v" * 16),
        ("qwen_image21", None, "v" * 16),
    ],
)
def test_only_what_is_generated_may_be_skipped(sparse_calls, device, case, change, video):
    model, plain = (quantized(families.build(case), device, kind) for kind in ("sparse", None))
    call = families.call(case, model, device)
    call |= change(call) if change else {}
    assert 1e-5 < relative_error(model(**call)[0], plain(**call)[0]) < 0.03
    assert video_of(sparse_calls) == [video] * 2
    assert "it is the first block" in notes(model)[0] and "sparse attention in" in notes(model)[-1]


@pytest.mark.parametrize("family", ["flux2", "qwen_image", "z_image"])
def test_a_picture_s_tokens_are_found(sparse_calls, device, family):
    model, call = (
        quantized(build(family, **({} if family == "z_image" else {"num_layers": 2})), device),
        inputs(family, device),
    )
    if "img_ids" in call:
        call["img_ids"][..., 0] = 0
    model(**call)
    video = video_of(sparse_calls)[0]
    assert (
        "v" in video
        and "." in video
        and (video.startswith if family == "z_image" else video.endswith)("v" * video.count("v"))
    )


def test_the_density_decides_how_much_is_skipped(device):
    def output(attention, **settings):
        model = quantized(families.build("wan"), device, attention, **settings)
        for block in model.blocks:
            block.attn1.norm_q.weight.mul_(3)
        torch.manual_seed(1)
        return model(**call_for(model, Sizes(1, 16, 6, 4, device, torch.float32)))[0]

    expected = output(None)
    dense, whole, half, fifth = (
        relative_error(each, expected)
        for each in (output("int8"), *(output("sparse", attention_density=share) for share in (1, 0.5, 0.2)))
    )
    assert whole < 1.2 * dense and 1.5 * whole < half < fifth


def test_the_report_says_what_stays_dense(device, monkeypatch):
    model = quantized(families.build("wan"), device)
    model(**families.call("wan", model, device))
    assert notes(model) == [
        "dense 8-bit attention in attn1, attn2: it is the first block",
        SPARSE.format("attn1") + "; dense 8-bit attention in attn2: it attends to other tokens than its own",
    ]
    monkeypatch.setattr(sparsity, "FEWEST_TOKENS", 33)
    model(**families.call("wan", model, device))
    assert notes(model)[1].startswith("dense 8-bit attention in attn1: there are under 33 tokens")


def sparse_wan(device, layers=2):
    pipe = build_pipeline("wan")
    pipe.transformer = build("wan", num_layers=layers)
    config = {"method": "fp8", "activation_scheme": "none", "attention": "sparse"}
    return quantize(pipe, {"transformer": config, "transformer_2": config}).to(device)


@pytest.fixture
def wan(device):
    return sparse_wan(device)


def sparse_calls_by_step(pipe, sparse_calls, steps, interrupt_at=None):
    counts = []

    def count(_, step, __, tensors):
        counts.append(sparse_calls.call_count)
        sparse_calls.reset_mock()
        if step == interrupt_at:
            raise KeyboardInterrupt
        return tensors

    picture(pipe, num_inference_steps=steps, max_sequence_length=4, output_type="latent", callback_on_step_end=count)
    return counts


def test_the_first_fifth_of_the_steps_is_dense_with_guidance_two_experts_and_an_adapter(wan, sparse_calls):
    wan.transformer.add_adapter(LoraConfig(r=4, target_modules=["to_q"], init_lora_weights=False))
    assert sparse_calls_by_step(wan, sparse_calls, 10) == [0, 0, *[2] * 8]
    assert sparse_calls_by_step(wan, sparse_calls, 4) == [0, 2, 2, 2]


def test_a_step_cache_s_skipped_steps_count(wan, sparse_calls):
    wan.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=1e9))
    counts = sparse_calls_by_step(wan, sparse_calls, 10)
    assert counts[:4] == [0] * 4 and counts[-3:] == [2] * 3


def test_an_interrupted_call_leaves_no_step_behind(wan, sparse_calls, device):
    with pytest.raises(KeyboardInterrupt):
        sparse_calls_by_step(wan, sparse_calls, 10, interrupt_at=0)
    wan.transformer(**inputs("wan", device))
    assert sparse_calls.call_count == 1
    sparse_calls.reset_mock()
    assert sparse_calls_by_step(wan, sparse_calls, 5) == [0, 2, 2, 2, 2]


def test_streamed_blocks_give_the_same_bits(sparse_calls):
    with simulated_gpu():
        resident = sparse_wan("cuda" if torch.cuda.is_available() else "cpu", layers=4)
        fit(pipe := sparse_wan("cpu", layers=4), tight(pipe))
        expected, actual = (picture(each, num_inference_steps=3, output_type="latent") for each in (resident, pipe))
        assert streamed(pipe) and sparse_calls.called and torch.equal(actual, expected)


def test_compiled_blocks_follow_the_step(device):
    model = quantized(families.build("wan"), device)
    call = call_for(model, Sizes(1, 16, 6, 2, device, torch.float32))

    def early_and_late(model):
        sparsity.progress.set(0, 5)
        early = model(**call)[0]
        sparsity.progress.set()
        return early, model(**call)[0]

    with mock.patch.object(attention, "sparse_attention", sparse_attention):
        eager, model = model, copy.deepcopy(model)
        early, late = early_and_late(eager)
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
        for actual, expected in zip(early_and_late(model), (early, late), strict=True):
            assert relative_error(actual, expected) < relative_error(early, late) / 3
    assert notes(model) == notes(eager)


def test_modular_loops_and_bars_that_are_iterated_tell_the_step(wan):
    from diffusers.modular_pipelines.wan.denoise import WanDenoiseStep

    assert [sparsity.progress.is_early for _ in wan.progress_bar(range(6))] == [True, True, *[False] * 4]
    assert len(wan.progress_bar(range(6))) == 6
    with WanDenoiseStep().progress_bar(total=5) as bar:
        assert sparsity.progress.is_early
        bar.update()
        assert not sparsity.progress.is_early


def test_it_is_saved_copied_compiled_and_removed_with_the_model(sparse_calls, device, tmp_path):
    model = quantized(families.build("wan"), device, attention_density=0.5)
    call = families.call("wan", model, device)
    expected = model(**call)[0]
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.float32).to(device)
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        sparse_calls.reset_mock()
        assert torch.equal(other(**call)[0], expected) and sparse_calls.call_args.args[7] == 0.5
        assert not other.dequantize()._forward_pre_hooks
    with mock.patch.object(attention, "sparse_attention", sparse_attention):
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert relative_error(compiled(**call)[0], expected) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_chroma_s_mask_is_taken_as_diffusers_takes_it(device, dtype):
    """Its pipeline gives floats, which torch adds to the scores."""
    model, plain = (quantized(families.build("chroma"), device, kind) for kind in ("int8", None))
    call = families.call("chroma", model, device)
    call["attention_mask"][:, 1:6] = False
    masks = [call | {"attention_mask": mask} for mask in (call["attention_mask"].to(dtype), None)]
    expected, unmasked = (plain(**each)[0] for each in masks)
    assert relative_error(model(**masks[0])[0], expected) < relative_error(unmasked, expected) / 3
    assert set(notes(model)) == {"8-bit attention in attn"}


@pytest.mark.parametrize("rows", [1, 32])
def test_ltx_2_s_mask_is_taken_if_all_queries_share_it(device, rows):
    model, plain = (quantized(families.build("ltx2"), device, kind) for kind in ("sparse", None))
    call = families.call("ltx2", model, device)
    if "video_self_attention_mask" not in type(model).forward.__wrapped__.__code__.co_varnames:
        pytest.skip("this diffusers has no such mask")
    masked = call | {"video_self_attention_mask": (torch.arange(32, device=device) < 9).float().expand(2, rows, -1)}
    expected = plain(**masked)[0]
    assert relative_error(model(**masked)[0], expected) < relative_error(plain(**call)[0], expected) / 3
    assert ("the mask differs between queries" in notes(model)[1]) == (rows > 1)


@pytest.mark.parametrize("kind", [INT8Config, FP8Config, GGUFConfig])
@pytest.mark.parametrize("density", [0, 1.5, float("nan"), "0.3", True])
def test_a_density_that_is_no_share_is_refused(kind, density):
    with pytest.raises(InputError, match="attention_density is a share"):
        kind(attention="sparse", attention_density=density)


def from_flags(*flags):
    options.add_quantization(parser := options.Parser())
    return pipeline_config(options.single_spec(parser.parse_args(flags)))


def test_the_command_line_sets_it_on_the_denoisers():
    sparse = ("--attention", "sparse", "--attention-density", "0.1")
    settings = {"attention": "sparse", "attention_density": 0.1}
    assert from_flags("--quantization", "Q4_K", *sparse).default == GGUFConfig(quant_type="Q4_K", **settings)
    assert from_flags("--quantization", "a.gguf", *sparse).quant_mapping == {
        "transformer": GGUFConfig("a.gguf", **settings)
    }
    mapping = from_flags("--quantization", '{"transformer": "fp8", "text_encoder": "int8"}', *sparse).quant_mapping
    assert mapping == {"transformer": FP8Config(**settings), "text_encoder": INT8Config()}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--attention sparse", "needs --quantization"),
        ("--quantization a.safetensors --attention int8", "needs a method"),
        ("--quantization int8 --attention-density 0.5", "goes with"),
    ],
)
def test_flags_that_would_do_nothing_are_refused(flags, cause):
    with pytest.raises(InputError, match=cause):
        from_flags(*flags.split())
