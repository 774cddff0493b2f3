"""What "auto" chooses follows the machine and `max_memory`, and never the memory that is free."""

import ast
import json
import re

import pytest
import torch

from diffusers_omni_quant import miniature
from diffusers_omni_quant.cli.app import main
from diffusers_omni_quant.common.errors import InputError
from diffusers_omni_quant.common.sizes import parse_size, size_text
from diffusers_omni_quant.pipeline import automatic
from diffusers_omni_quant.placement import Limits, system
from diffusers_omni_quant.placement.copies import InFile
from diffusers_omni_quant.placement.members import member_of
from diffusers_omni_quant.reporting.preview import foresee_pipeline
from diffusers_omni_quant.weights import cache
from diffusers_omni_quant.weights.sources.substitutes import PUBLISHED_FILES
from tests.placement.support import load, tight
from tests.placement.test_landing import LARGE, draw
from tests.support.gpu import simulated_gpu
from tests.support.hub import serve_hub


def foresee(spec="auto", memory=None, model=miniature.PATH):
    return foresee_pipeline(model, spec, torch.float32, limits=memory and Limits(None, 0, memory)).report


def formats(described):
    return {(name, layer.name): layer.format for name in LARGE for layer in described.components[name].layers}


def line(caplog):
    return [each for each in caplog.messages if each.startswith('"auto" chose')][-1]


def test_free_memory_plays_no_part(monkeypatch):
    with simulated_gpu() as card:
        expected = formats(foresee())
        card.free = 2**20
        monkeypatch.setattr(system, "spare_memory", lambda: 2**20)
        assert formats(foresee()) == expected and "INT8" in expected.values()
        card.total = 2**20
        monkeypatch.setattr(system, "total_memory", lambda: 2**20)
        assert "INT8" not in formats(foresee()).values()


def test_it_steps_down_until_memory_holds_it_and_stops_at_q4_k(caplog):
    size = foresee(memory=2**30).to_dict()["bytes"]
    smaller = foresee(memory=size * 9 // 10)
    assert smaller.to_dict()["bytes"] <= size * 0.91 and "do not fit" not in line(caplog)
    kinds = set(formats(foresee(memory=1)).values())
    assert "Q4_K" in kinds and not kinds & {"Q2_K", "Q3_K"} and "do not fit" in line(caplog)


def test_it_counts_only_what_trim_keeps(caplog):
    counted, loaded = [], []
    for trim in (False, True):
        loaded.append(foresee({"method": "auto", "trim": trim}, 2**30).components["text_encoder"].bytes)
        counted.append(parse_size(re.search(r"text_encoder: INT8 \((.*?)\)", line(caplog))[1]))
    assert counted[0] - counted[1] == pytest.approx(loaded[0] - loaded[1], rel=0.05) and loaded[1] < loaded[0]


def test_what_does_not_fit_streams_from_the_cache(device):
    with simulated_gpu():
        plain = load("int8")
        limits = tight(plain) | {"cpu": "4.4MiB"}  # What is not packed, and little more.
        for _ in ("made", "found"):
            placed = load("int8", device_map="auto", max_memory=limits)
            parts = member_of(placed.transformer).parts.values()
            (file,) = {file.path for part in parts if isinstance(part.copy, InFile) for file in part.copy.files}
            assert str(file).startswith(str(cache.root()))
            assert torch.equal(draw(placed), draw(plain.to(device)))
        with pytest.raises(InputError, match="offload_folder"):
            load({"method": "int8", "cache": False}, device_map="auto", max_memory=limits)


def test_its_line_tells_of_a_large_download(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(automatic, "_LARGE_DOWNLOAD", 2**20)
    monkeypatch.setitem(PUBLISHED_FILES, "owner/model", {"transformer": "other/files:Q4_K_M"})
    size = sum(path.stat().st_size for name in LARGE for path in (miniature.PATH / name).glob("*.safetensors"))
    with serve_hub(tmp_path) as hub:
        hub.add("Owner/Model", miniature.PATH)
        load("auto", "Owner/Model")
        assert f"downloads {size_text(size)}" in line(caplog) and '"other/files:Q4_K_M"' in line(caplog)
        foresee(model="Owner/Model")
        assert "downloads" not in line(caplog)


def test_inspect_prints_the_lines_that_pin_the_choice(capsys):
    memory = ["--gpu-memory", "1KiB", "--host-memory", "1MiB"]
    assert main(["inspect", str(miniature.PATH), "--quantization", "auto", "--json", *memory]) == 0
    shown = json.loads(capsys.readouterr().out)
    spec = ast.literal_eval(re.search(r"pipeline_config\((\{.*\})\)", shown["code"], re.DOTALL)[1])
    assert "'auto'" not in str(spec) and "gguf" in str(spec)
    assert foresee_pipeline(miniature.PATH, spec).report.to_dict()["bytes"] == shown["bytes"]
