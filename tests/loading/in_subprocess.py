"""Loads models where memory can be measured or capped: `python -m tests.loading.in_subprocess MODE CASES_AS_JSON`."""

import importlib
import json
import multiprocessing
import os
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import torch

import diffusers_omni_quant


def case(kind, folder, config, **arguments):
    return [kind.__module__, kind.__name__, str(folder), config.__name__, {k: str(v) for k, v in arguments.items()}]


def results_of(mode, cases):
    """Without a GPU, whose driver alone takes more memory than these models."""
    done = subprocess.run(
        [sys.executable, "-m", __spec__.name, mode, json.dumps(cases)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def load(module, name, folder, config, arguments, **options):
    config = getattr(diffusers_omni_quant, config)(**arguments)
    kind = getattr(importlib.import_module(module), name)
    return kind.from_pretrained(folder, quantization_config=config, dtype=torch.bfloat16, **options)


def held_bytes(model):
    return sum(tensor.nbytes for tensor in model.parameters())


def _peak(warm_up, measured):
    load(*warm_up)  # Code that runs for the first time is paged in, and would count.
    before = psutil.Process().memory_info().rss
    model = load(*measured)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if ".gguf" in line or ".safet" in line]
    return {"peak": peak, "held": held_bytes(model), "mapped": mapped}


def _peaks(cases):
    """Each in a process of its own, forked so that the imports are paid for once."""
    for (module, *_), _ in cases:
        importlib.import_module(module)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        return pool.starmap(_peak, cases, chunksize=1)


def _errors(cases):
    """What each case but the first, which is sound, raises with only 256 MiB more to spend."""
    load(*cases[0])
    limit = psutil.Process().memory_info().vms + 256 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    messages = []
    for bad in cases[1:]:
        try:
            load(*bad)
            messages.append("It loaded.")
        except (ValueError, OSError) as error:
            messages.append(str(error))
    return messages


if __name__ == "__main__":
    print(json.dumps({"peaks": _peaks, "errors": _errors}[sys.argv[1]](json.loads(sys.argv[2]))))
