"""Runs the benchmarks' own code on small models. Nothing here looks at a time."""

import argparse
import functools
import importlib
from pathlib import Path
from types import SimpleNamespace

import diffusers
import pytest
import torch

from diffusers_omni_quant import ggml, report
from tests.support.models import ENCODERS, TRANSFORMERS, mistral3

pytestmark = pytest.mark.slow

METERS = ("synchronize", "reset_peak_memory_stats", "max_memory_allocated", "max_memory_reserved", "get_device_name")
SMALL_MODELS = {
    "dev": TRANSFORMERS["flux2"],
    "qwen-image": TRANSFORMERS["qwen_image"],
    "wan": TRANSFORMERS["wan"],
    "z-image": TRANSFORMERS["z_image"],
    "mistral": functools.partial(mistral3, num_hidden_layers=32, intermediate_size=256, head_dim=64),
}


@pytest.fixture
def example(monkeypatch):
    """Imports a benchmark that makes small models, and that finds the GPU's meters without a GPU."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks")
    monkeypatch.setattr("random_models.MODELS", SMALL_MODELS)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *_: None)
    if not torch.cuda.is_available():
        for meter in METERS:
            monkeypatch.setattr(torch.cuda, meter, lambda *_: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**36))
    return importlib.import_module


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmark")


@pytest.mark.parametrize(
    ("model", "variant", "paths"),
    [
        ("dev", "bf16", None),
        ("dev", "layerwise", None),
        ("dev", "diffusers-gguf", "another quantizer"),
        ("dev", "fp8+lora+shapes", "FP8 GEMM; fused blocks"),
        ("dev", "fp8+unfused", "FP8 GEMM; stock forward (fused=False)"),
        ("dev", "Q4_K+int8", "decode, INT8 GEMM; fused blocks"),
        ("dev", "comfy-kitchen", None),
        ("dev", "comfy-int8", "ran as: INT8 GEMM; fused blocks"),
        ("dev", "comfy-w4a8", "decode, INT8 GEMM; fused blocks"),
        ("dev", "comfy-nvfp4", "decode, INT8 GEMM; fused blocks"),
        ("dev", "Q4_K+online", "decode, dense GEMM; fused blocks"),
        pytest.param("dev", "Q4_K+cap8", "decode, dense GEMM; fused blocks", marks=pytest.mark.gpu),
        ("qwen-image", "int8+shapes", "decode, dense GEMM; fused blocks"),
        ("z-image", "fp8+shapes", "FP8 GEMM; fused blocks"),
        ("wan", "fp8+attention", "there are under 4096 queries or keys)"),
        ("mistral", "bf16", None),
        ("mistral", "fp8+trim", "FP8 GEMM; fused blocks"),
    ],
)
def test_a_variant_is_timed_on_the_path_that_it_names(
    example, work, fast_paths, monkeypatch, capsys, model, variant, paths
):
    benchmark = example("benchmark")
    monkeypatch.setattr(benchmark, "SHAPES", [(64, 1), (32, 2)])
    monkeypatch.setattr(benchmark, "TEXT_TOKENS", 8)
    benchmark.measure(model, benchmark.known_variant(variant), work, 1, {})

    lines = capsys.readouterr().out.splitlines()
    shapes = [line.split(" | ")[2] for line in lines if line.startswith(f"| {model} | {variant} |")]
    assert shapes == (["64x1", "32x2"] if "shapes" in variant else ["64x1"])
    assert lines[-1].endswith(paths or "MiB |")


def test_a_compiled_copy_takes_turns_with_the_eager_model(example, work, fast_paths, monkeypatch, capsys):
    benchmark, paired, compiled = example("benchmark"), example("benchmark_compile"), []
    monkeypatch.setattr(benchmark, "SHAPES", [(32, 1)])
    monkeypatch.setattr(benchmark, "TEXT_TOKENS", 8)
    monkeypatch.setitem(paired.WAYS, "blocks", compiled.append)
    monkeypatch.setattr(benchmark, "seconds", lambda model, *_: 0.002 if model in compiled else 0.003)
    paired.compare("dev", "fp8", ["blocks"], work, rounds=2)
    assert "one_by_one 3.0 and 2.0 ms, 1.500 ± 0.000" in capsys.readouterr().out


@pytest.mark.parametrize("variant", ["fp16", "fp8+lroa", "Q4_K+cap"])
def test_a_misspelt_variant_is_refused(example, variant):
    with pytest.raises(argparse.ArgumentTypeError, match="unknown"):
        example("benchmark").known_variant(variant)


@pytest.mark.parametrize(
    ("case", "methods"),
    [
        ("int8", ["omni_int8", "omni_int8"]),
        ("fp8-encoder", ["omni_fp8", None]),
        ("gguf-fp8", ["omni_fp8", "omni_gguf"]),
    ],
)
def test_a_request_is_metered_at_each_stage(example, work, monkeypatch, capsys, case, methods):
    small_vae = functools.partial(diffusers.AutoencoderKLFlux2, block_out_channels=(32,) * 4, layers_per_block=1)
    benchmark = example("benchmark_pipeline")
    monkeypatch.setattr(example("random_models"), "vae", small_vae)
    pipeline = benchmark.load(case, work)
    benchmark.request(pipeline, "request", 2, side=32, max_sequence_length=16)

    components = report(pipeline).components
    assert [components[name].method for name in ("text_encoder", "transformer")] == methods
    line = capsys.readouterr().out.splitlines()[-1]
    assert all(stage in line for stage in ("text_encoder", "transformer", "vae"))


@pytest.mark.parametrize(("name", "setting"), [("dev", "Q4_K"), ("wan", "int8")])
def test_a_placed_request_gets_a_row(example, work, monkeypatch, capsys, name, setting):
    small_vae = functools.partial(diffusers.AutoencoderKLFlux2, block_out_channels=(32,) * 4, layers_per_block=1)
    benchmark = example("benchmark_placement")
    monkeypatch.setattr(example("random_models"), "vae", small_vae)
    monkeypatch.setattr("random_models.OTHERS", {"wan-14b": TRANSFORMERS["wan"], "umt5": ENCODERS["umt5"]})
    pipeline = benchmark.load(argparse.Namespace(pipeline=name, setting=setting, work=work), device_map="auto")
    settings = {"height": 32, "width": 32, "max_sequence_length": 16} | ({"num_frames": 1} if name == "wan" else {})
    assert benchmark.measure(pipeline, "case", settings, repeats=0).shape[-3:] == (3, 32, 32)
    assert "| streamed 0.0 GiB |" in capsys.readouterr().out


def test_each_way_to_start_gets_a_row(example, tmp_path, monkeypatch, capsys):
    benchmark = example("benchmark_start")
    small = {"transformer": TRANSFORMERS["flux2"], "text_encoder": ENCODERS["qwen3"]}
    monkeypatch.setattr(benchmark, "klein", lambda: {name: make() for name, make in small.items()})
    monkeypatch.setattr(benchmark, "in_children", lambda *calls: [call() for call in calls])
    monkeypatch.setattr(benchmark, "warm_up", lambda: None)
    monkeypatch.setattr(benchmark, "load_and_draw", lambda folder, spec, side: (benchmark.load(folder, spec)[1], 1.0))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("diffusers_omni_quant.loading.caching.LARGE", 0)
    for step in (benchmark.write_files, benchmark.measure):
        step(benchmark.ROWS, tmp_path, tmp_path / "disk")
    assert capsys.readouterr().out.count(" s | ") == 10


def test_every_block_type_gets_a_row_with_its_bits(example, monkeypatch, capsys):
    benchmark = example("benchmark_blocks")
    for name, size in {"ROWS": 16, "ENCODED_ROWS": 4, "COLUMNS": 256}.items():
        monkeypatch.setattr(benchmark, name, size)
    benchmark.print_types(list(ggml.FORMATS), has_fp8=True)

    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    bits = {row[0].removesuffix(" (torch)"): row[1] for row in rows}
    assert list(bits) == list(ggml.FORMATS)
    assert (bits["Q8_0"], bits["Q4_K"]) == ("8.50", "4.50")


def test_attention_gets_a_row_for_each_form(example, monkeypatch, capsys):
    benchmark = example("benchmark_attention")
    monkeypatch.setattr(benchmark, "HEADS", 2)
    benchmark.measure(70)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert [row[1] for row in rows] == ["E4M3", "float16", "E4M3, sparse", "float16, sparse"]
    assert all(float(row[4]) > 0.999 for row in rows)


def test_video_gets_a_row_for_each_call(example, monkeypatch, capsys):
    benchmark = example("benchmark_video")
    monkeypatch.setattr(benchmark, "GRID", 2)
    monkeypatch.setattr(benchmark, "REQUEST", {"height": 16, "width": 16, "num_frames": 1})
    monkeypatch.setattr(diffusers, "AutoencoderKLWan", functools.partial(diffusers.AutoencoderKLWan, base_dim=2))
    benchmark.measure("wan", [1], [1])
    out = capsys.readouterr().out
    assert all(f"| A {call} | FP8, sparse |" in out for call in ("step of 1 frames", "request of 1 steps"))


def test_calibration_gets_a_row(example, work, monkeypatch, capsys):
    small_vae = functools.partial(diffusers.AutoencoderKLFlux2, block_out_channels=(32,) * 4, layers_per_block=1)
    monkeypatch.setattr(example("random_models"), "vae", small_vae)
    call = {"prompts": "a fox", "height": 32, "width": 32, "num_inference_steps": 1, "max_sequence_length": 32}
    example("benchmark_calibration").measure("dev", work, None, **call)
    assert "| dev | Q4_K_M | 16 layers |" in capsys.readouterr().out


def test_training_is_timed_on_fused_blocks(example, fast_paths, monkeypatch, capsys):
    monkeypatch.setattr(example("benchmark"), "TEXT_TOKENS", 2)
    example("benchmark_training").main(["dev", "int8", "--side", "32", "--iterations", "1"])
    assert "INT8 GEMM; fused blocks" in capsys.readouterr().out


def test_a_step_is_timed_at_its_full_depth(example, fast_paths, monkeypatch, capsys):
    steps = example("benchmark_steps")
    monkeypatch.setitem(SMALL_MODELS, "deep", functools.partial(TRANSFORMERS["qwen_image"], num_layers=8))
    monkeypatch.setattr(steps, "SIDE", 32)
    monkeypatch.setattr(steps.benchmark, "TEXT_TOKENS", 8)
    steps.step("deep", ["int8+lora"], 1)
    assert "': 8}" in (row := capsys.readouterr().out) and "{'fused" in row
