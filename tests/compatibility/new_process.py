"""Run by `test_new_process.py` with a folder of saved models. Loads each before and after importing the package."""

import importlib
import sys
from pathlib import Path

import diffusers
import torch
import transformers

from tests.support.models import run

CLASSES = {"flux2": diffusers.Flux2Transformer2DModel, "mistral3": transformers.Mistral3ForConditionalGeneration}
PACKAGE = "diffusers_omni_quant"


def load_all(root):
    results = {}
    for folder in root.glob("*-*"):
        name = folder.name.partition("-")[0]
        try:
            results[folder.name] = run(CLASSES[name].from_pretrained(folder, dtype=torch.float32), name)
        except (RuntimeError, ValueError) as error:
            results[folder.name] = repr(error)
    return results


def main(root):
    assert PACKAGE not in sys.modules
    results = {"not imported": load_all(root)}
    importlib.import_module(PACKAGE)
    results["imported"] = load_all(root)
    for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
        del sys.modules[name]
    importlib.reload(importlib.import_module(PACKAGE))
    results["imported again"] = load_all(root)
    torch.save(results, root / "results.pt")


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))  # The order of a sum depends on it.
    main(Path(sys.argv[1]))
