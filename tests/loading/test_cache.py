"""Nothing is quantized twice, and the cache never serves other weights than a load without it would make."""

import errno
import gc
import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from diffusers_omni_quant import FP8Config, GGUFConfig, INT8Config
from diffusers_omni_quant.cli.app import main
from diffusers_omni_quant.common.errors import InputError
from diffusers_omni_quant.formats.eight_bit import EightBit
from diffusers_omni_quant.loading import caching
from diffusers_omni_quant.weights import cache, payload
from tests.loading.test_reading import assert_same
from tests.support.models import build


@pytest.fixture
def load(checkpoint):
    def load(config=None, name="flux2", folder=None, dtype=torch.bfloat16, **options):
        kind, own = checkpoint(name)
        config = config or INT8Config(cache=True)
        return kind.from_pretrained(folder or own, quantization_config=config, dtype=dtype, **options)

    return load


@pytest.fixture
def roundings(monkeypatch):
    calls, encode = [], EightBit.encode
    monkeypatch.setattr(EightBit, "encode", lambda *args: calls.append(1) or encode(*args))
    return calls


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == caching.logger.name]


@pytest.mark.parametrize("name", ["flux2", "qwen3"])
@pytest.mark.parametrize("device_map", [None, pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_second_load_rounds_nothing(name, device_map, load, roundings, caplog):
    settings = {"modules_to_convert": ["embed_tokens", "lm_head"]} if name == "qwen3" else {}
    plain, first = (load(INT8Config(cache=each, **settings), name, device_map=device_map) for each in (False, True))
    (entry,), _ = cache.entries(), roundings.clear()
    second = load(INT8Config(cache=True, **settings), name, device_map=device_map)
    assert not roundings and second.device.type == (device_map or "cpu")
    (line,) = lines(caplog)
    assert f"{type(plain).__name__} as INT8" in line and str(entry.folder) in line
    for model in (first, second, type(plain).from_pretrained(entry.folder, dtype=torch.bfloat16)):
        assert_same(model, plain)
    assert "cache" not in second.hf_quantizer.quantization_config.to_dict()


def test_by_default_only_a_large_gguf_type_is_kept(load, monkeypatch):
    load(GGUFConfig(quant_type="Q8_0"))
    monkeypatch.setattr(caching, "LARGE", 2**20)
    load(INT8Config()), load(GGUFConfig(quant_type="Q8_0", cache=False))
    assert not cache.entries()
    load(GGUFConfig(quant_type="Q8_0"))
    assert len(cache.entries()) == 1
    with pytest.raises(InputError, match="cache is True or False"):
        INT8Config(cache="yes")


def test_whatever_changes_the_weights_changes_the_key(load, roundings, checkpoint, tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("flux2")[1], tmp_path / "model")
    (file,) = folder.glob("*.safetensors")

    def edit_and_keep_the_date():
        status, data = file.stat(), bytearray(file.read_bytes())
        data[len(data) // 4 * 2] ^= 0x40
        file.write_bytes(data)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    def misses(kind=INT8Config, dtype=torch.bfloat16, **settings):
        roundings.clear()
        load(kind(cache=True, **settings), folder=folder, dtype=dtype)
        return bool(roundings)

    assert misses() and not misses(fused=False)
    assert misses(FP8Config) and misses(dtype=torch.float16) and misses(modules_to_not_convert="to_q")
    edit_and_keep_the_date()
    assert misses()
    monkeypatch.setattr(caching, "ROUNDING_VERSION", -1)
    assert misses()


def test_other_bytes_need_another_rounding_version():
    """The weights are small integers, so that no sum depends on its order."""
    weight = ((torch.arange(2048) * 7919 % 251 - 125) / 64).view(8, 256)
    formats = ("INT8", "FP8", "Q8_0", "Q4_0")
    data = b"".join(payload.make_payload(weight, name).qweight.numpy().tobytes() for name in formats)
    assert (payload.ROUNDING_VERSION, hashlib.sha256(data).hexdigest()[:12]) == (1, "e594999e3e3f")


def flip_a_byte(path):
    with path.open("rb+") as file:
        file.seek(path.stat().st_size - 5000)
        file.write(b"\x55\xaa")


DAMAGE = {
    "changed": lambda folder: flip_a_byte(next(folder.glob("*.safetensors"))),
    "cut off": lambda folder: os.truncate(next(folder.glob("*.safetensors")), 1000),
    "gone": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "no record": lambda folder: (folder / "entry.json").write_text("[1"),
}


def test_a_damaged_entry_is_made_again(load):
    expected = load()
    for damage in DAMAGE.values():
        damage(cache.entries()[0].folder)
        assert [entry.description for entry in cache.entries()] == [None]
        assert_same(load(), expected)
        assert [bool(entry.description) for entry in cache.entries()] == [True]


def test_the_longest_unused_entry_makes_way_unless_it_is_in_use(load, monkeypatch, caplog):
    def folders_after(pattern):
        load(INT8Config(pattern, cache=True)), gc.collect()
        return [entry.folder for entry in cache.entries()]

    (first,) = folders_after("to_q")
    monkeypatch.setenv(cache.SIZE_VARIABLE, str(int(2.5 * cache.entries()[0].size)))
    _, second = folders_after("to_k")
    assert folders_after("to_q") == [second, first]
    kept, third = folders_after("to_v")
    assert kept == first
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        (first / "last_user").write_text(str(other.pid))
        model = load(INT8Config("to_v", cache=True))
        assert set(folders_after("to_k")) == {first, third}, model
        other.communicate(b"\n")
    assert "leaves no room" in lines(caplog)[-1]


@pytest.mark.parametrize("trouble", ["little space", "full", "no folder"])
def test_a_load_goes_on_without_its_entry(trouble, load, monkeypatch, tmp_path, caplog):
    def fail(path, layouts, supply):
        supply.take(next(iter(layouts))), path.write_bytes(b"part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        if trouble == "little space":
            patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**40, free=10 * 2**30))
        elif trouble == "full":
            patch.setattr(caching, "_write", fail)
        else:
            (tmp_path / "file").touch()
            patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "file"))
        model = load()
    assert_same(model, load(INT8Config()))
    assert not cache.entries() and ["is not cached" in line for line in lines(caplog)] == [True]


def test_a_bad_weight_or_an_interrupt_leaves_no_entry(load, tmp_path, monkeypatch):
    model = build("flux2")
    model.transformer_blocks[0].attn.to_v.weight.data[0, 0] = torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"to_v\.weight"):
        load(folder=tmp_path)
    monkeypatch.setattr(EightBit, "encode", lambda *args: (_ for _ in ()).throw(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        load()
    assert not cache.entries()


def test_a_second_writer_waits_and_finds_the_entry_made(load, roundings, monkeypatch):
    """Threads lock files against each other as processes do."""
    load()
    folder, is_waiting, only_writer = cache.entries()[0].folder, threading.Event(), cache.only_writer
    record = (folder / "entry.json").rename(folder / "unfinished")
    monkeypatch.setattr(cache, "only_writer", lambda: is_waiting.set() or only_writer())
    roundings.clear()
    models = []
    with only_writer():
        (second := threading.Thread(target=lambda: models.append(load()))).start()
        assert is_waiting.wait(120)
        record.rename(folder / "entry.json")
    second.join()
    assert models and not roundings


def test_the_command_lists_the_cache_and_clears_nothing_else(load, tmp_path, capsys, monkeypatch):
    load()
    others = [cache.root() / "notes.txt", cache.root().parent / "other", tmp_path / "linked"]
    for path in others:
        path.write_text("mine")
    (cache.root() / ("a" * 32)).symlink_to(tmp_path)
    capsys.readouterr()
    assert main(["cache", "--json"]) == 0
    (entry,) = json.loads(capsys.readouterr().out)["entries"]
    assert "Flux2Transformer2DModel as INT8" in entry["description"] and entry["bytes"] > 2**20
    assert main(["cache", "--clear"]) == 0 and "Removed" in capsys.readouterr().out
    assert not cache.entries() and all(path.read_text() == "mine" for path in others)
    monkeypatch.setenv(cache.SIZE_VARIABLE, "plenty")
    assert main(["cache"]) == 2 and cache.SIZE_VARIABLE in capsys.readouterr().err
    assert main(["cache", "--clear"]) == 0
