"""The miniature with 4 of its encoder's 31 layers, which halves a load. It draws, though not what it is asked for."""

import json
import re
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from diffusers_omni_quant import miniature

LAYERS = 4
# Its calls need this argument, or these flags.
OUT_LAYERS = {"text_encoder_out_layers": (1, 2, 3)}
OUT_LAYERS_FLAGS = ("--set", "text_encoder_out_layers=[1, 2, 3]")


def _write(folder):
    shutil.copytree(miniature.PATH, folder, ignore=shutil.ignore_patterns("__*"))
    config_file, weights_file = folder / "text_encoder/config.json", folder / "text_encoder/model.safetensors"
    config, weights = json.loads(config_file.read_text()), load_file(miniature.PATH / "text_encoder/model.safetensors")
    config["text_config"]["num_hidden_layers"] = LAYERS
    config_file.write_text(json.dumps(config))
    beyond = [key for key in weights if (layer := re.search(r"layers\.(\d+)", key)) and int(layer[1]) >= LAYERS]
    save_file({key: weights[key] for key in weights.keys() - beyond}, weights_file, {"format": "pt"})
    return folder


_temporary = tempfile.TemporaryDirectory()
SHALLOW = _write(Path(_temporary.name) / "miniature")
