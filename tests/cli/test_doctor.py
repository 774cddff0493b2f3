"""Without a GPU, each operation's reference stands in for its kernel, so that the checks still have work to do."""

import getpass
import json
import re
from pathlib import Path

import pytest
import torch

import diffusers_omni_quant
from diffusers_omni_quant.doctor import advice, checks, machine, samples, timings
from diffusers_omni_quant.kernels import runtime
from diffusers_omni_quant.kernels.runtime import OPERATIONS


@pytest.fixture(autouse=True)
def _short_timings(monkeypatch):
    monkeypatch.setattr(timings, "_SECONDS", 0)
    monkeypatch.setattr(timings, "_ATTENTION", (1, 256, 2, 128))
    monkeypatch.setattr(samples, "layer_shape", lambda device: (64, 256, 128))


@pytest.fixture
def kernels(fast_paths, monkeypatch):
    monkeypatch.setattr(runtime, "_failures", {})
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "current_device", lambda: None)
        for module in (runtime, checks):
            monkeypatch.setattr(module, "triton_obstacle", lambda device: None)
        for operation in OPERATIONS.values():
            monkeypatch.setattr(operation, "kernel", operation.reference)


@pytest.fixture
def few_workloads(kernels, monkeypatch):
    formats = checks.format_workloads
    monkeypatch.setattr(checks, "format_workloads", lambda device: {k: formats(device)[k] for k in ("Q4_K", "Q8_0")})
    monkeypatch.setattr(checks, "model_workloads", lambda device: {})


def examined(omni_quant, *flags):
    outcome = omni_quant("doctor", "--json", *flags)
    found = json.loads(outcome.out, parse_constant=pytest.fail)
    return outcome.code, found, {kernel["name"]: kernel for kernel in found["kernels"]}


def test_every_kernel_of_the_package_is_checked(omni_quant, kernels):
    """For a new kernel, add a call to doctor/workloads.py."""
    sources = "".join(path.read_text() for path in Path(diffusers_omni_quant.__file__).parent.rglob("*.py"))
    code, found, results = examined(omni_quant)
    assert results.keys() == set(re.findall(r'= Operation\(\s*"(\w+)"', sources))
    assert (found["errors"], [each for each in found["kernels"] if each["status"] != "right"], code) == ([], [], 0)
    assert all(row["speed"] > 0 for row in (*found["products"], *found["attention"]))
    assert not any("run" in vars(operation) for operation in OPERATIONS.values())


FAULTS = {
    "a little large": lambda out: out * 1.1,
    "one value": lambda out: out.flatten().index_fill(0, out.abs().argmax(), 0).view_as(out),
    "not finite": lambda out: out / 0,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_named(fault, omni_quant, few_workloads, monkeypatch):
    def broken(packed, ggml_type, dtype):
        out = OPERATIONS["ggml_decode"].reference(packed, ggml_type, dtype)
        return FAULTS[fault](out) if ggml_type == "Q8_0" else out

    monkeypatch.setattr(OPERATIONS["ggml_decode"], "kernel", broken)
    code, found, results = examined(omni_quant)
    assert (code, found["setting"]) == (1, None)
    assert {name: each["types"] for name, each in results.items() if each["status"] == "wrong"} == {
        "ggml_decode": ["Q8_0"]
    }
    outcome = omni_quant("doctor")
    assert outcome.code == 1 and re.search(r"ggml_decode +wrong +Q8_0", outcome.out) and "Do not trust" in outcome.out


@pytest.mark.filterwarnings("ignore:The ggml_decode kernel")
def test_a_kernel_that_does_not_build_is_no_wrong_one_and_gives_away_no_path(omni_quant, few_workloads, monkeypatch):
    def fail(*args):
        raise RuntimeError(f"gcc {Path.home()}/secret/main.c -I/srv/secret C:\\secret\\a.h, as {getpass.getuser()}")

    monkeypatch.setattr(OPERATIONS["ggml_decode"], "kernel", fail)
    monkeypatch.setattr(Path, "home", lambda: Path("/home/my secret"))
    monkeypatch.setattr(getpass, "getuser", lambda: "secret")
    code, found, results = examined(omni_quant)
    assert (code, results["ggml_decode"]["status"]) == (0, "failed") and "C compiler" in found["advice"][-1]
    assert "secret" not in json.dumps(found) and machine.anonymous("12 GB/s and/or more") == "12 GB/s and/or more"


def test_on_a_cpu(omni_quant):
    outcome = omni_quant("doctor", "--device", "cpu")
    assert outcome.code == 0 and "GPU: none" in outcome.out and f"torch {torch.__version__}" in outcome.out
    assert "no Triton kernels on cpu" in outcome.out and 'pipeline_config("Q8_0")' in outcome.out
    assert re.search(r"Q4_K, exact +[\d.]+ ms", outcome.out)


@pytest.mark.parametrize(
    ("int8", "fp8", "changes", "words"),
    [
        (1.9, 2.0, {}, '"int8"'),
        (0.4, 2.0, {}, '"fp8"'),
        (1.9, None, {"attention": [{"name": "8-bit", "speed": 1.4}]}, 'attention="int8"'),
        (None, None, {"versions": {"triton": None}}, "pip install triton-windows"),
        (None, None, {"gpu": None, "versions": {"cuda": None}}, "CUDA build of torch"),
        (1.9, 2.0, {"bus": {"pins": False}}, "does not pin"),
    ],
)
def test_the_advice(int8, fp8, changes, words):
    found = {
        "system": {"name": "Windows", "has_unused_nvidia_driver": True},
        "products": [{"name": name, "speed": speed} for name, speed in (("BF16", 1), ("INT8", int8), ("FP8", fp8))],
        "attention": [{"name": "8-bit", "speed": None}],
        **{"device": "cuda", "gpu": {}, "versions": {"triton": "3.6"}, "bus": None},
        **{"kernels": [], "notes": [], "errors": []},
    }
    assert words in advice.advice_for(found | changes)["advice"][-1]
