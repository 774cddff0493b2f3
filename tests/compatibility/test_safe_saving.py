"""A save never harms what is in its folder."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import diffusers
import pytest
import torch

from diffusers_omni_quant import FP8Config, miniature, report
from diffusers_omni_quant.common.staging import PREFIX, staged

from .subjects import load_miniature

pytestmark = pytest.mark.filterwarnings("ignore:This save replaces")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits and fork")


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextlib.contextmanager
def full_disk():
    import resource

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(miniature.PATH, tmp_path / "model", ignore=shutil.ignore_patterns("__*"))


@posix
@pytest.mark.parametrize("part", ["", "transformer", "text_encoder"])
def test_a_full_disk_leaves_the_folder_as_it_was(part, source):
    pipeline = load_miniature(folder=source)
    pipeline.transformer.save_pretrained(source / "transformer", max_shard_size="1MB")
    before, saved = contents(source), getattr(load_miniature("gguf"), part) if part else load_miniature("gguf")
    with full_disk(), pytest.raises(OSError):
        saved.save_pretrained(source / part)
    assert contents(source) == before


def write(folder, text, then=lambda: None):
    with staged(folder, lambda new: [Path("outdated")]) as new:
        (new / "part").mkdir()
        for name in ("config.json", "part/weights"):
            (new / name).write_text(text)
        then()


@pytest.fixture
def written(tmp_path):
    write(tmp_path, "old")
    (tmp_path / "outdated").write_text("old")
    return contents(tmp_path)


def in_child(function):
    if (child := os.fork()) == 0:
        try:
            function()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def at_rename(number, action, monkeypatch):
    calls, rename = itertools.count(), Path.rename
    monkeypatch.setattr(Path, "rename", lambda *args: action() if next(calls) == number else rename(*args))


@pytest.mark.parametrize("number", range(6))
def test_a_switch_that_fails_is_undone(number, written, tmp_path, monkeypatch):
    at_rename(number, Path("/absent").read_text, monkeypatch)
    with pytest.raises(OSError):
        write(tmp_path, "new")
    assert contents(tmp_path) == written


@posix
@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize("number", range(6))
def test_the_next_run_undoes_and_clears_what_a_kill_left(number, written, tmp_path, monkeypatch):
    in_child(lambda: at_rename(number, lambda: os._exit(9), monkeypatch) or write(tmp_path, "new"))
    assert list(tmp_path.glob(f"{PREFIX}*"))
    # With no config there is no model, so the halves are never loaded together.
    assert not (tmp_path / "config.json").exists() or (tmp_path / "part/weights").read_text() == "old"
    with staged(tmp_path):
        pass
    assert contents(tmp_path) == written


@posix
@pytest.mark.filterwarnings("ignore:This process")
def test_a_terminated_run_removes_its_output(tmp_path):
    def terminated():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        write(tmp_path / "new/folder", "new", lambda: signal.raise_signal(signal.SIGTERM))

    in_child(terminated)
    assert not contents(tmp_path)


def test_a_run_in_progress_is_not_cleared(tmp_path):
    with staged(tmp_path) as new:
        (new / "slow").write_text("kept")
        write(tmp_path, "quick")
    assert (tmp_path / "slow").read_text() == "kept"


def test_replacing_dense_weights_warns_before_anything_changes(source):
    pipeline, before = load_miniature(folder=source), contents(source)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="replaces the unquantized model"):
        warnings.filterwarnings("error", "This save")
        pipeline.save_pretrained(source)
    assert contents(source) == before


@pytest.mark.parametrize("part", ["", "transformer", "text_encoder"])
def test_a_variant_beside_other_weights_is_refused(part, source, tmp_path):
    pipeline, before = load_miniature(folder=source), contents(source)
    saved = getattr(pipeline, part) if part else pipeline
    with pytest.raises(ValueError, match="folder of its own"):
        saved.save_pretrained(source / part, variant="fp8")
    assert contents(source) == before
    saved.save_pretrained(tmp_path / "own", variant="fp8")
    assert report(type(saved).from_pretrained(tmp_path / "own", variant="fp8")).to_dict()["bytes"]


@posix
@pytest.mark.parametrize("linked", ["files", "folders"])
def test_a_save_never_writes_through_a_link(linked, source, tmp_path):
    snapshot, before = tmp_path / "snapshot", contents(source)
    if linked == "files":
        shutil.copytree(source, snapshot, copy_function=os.symlink)
    else:
        snapshot.mkdir()
        for path in source.iterdir():
            (snapshot / path.name).symlink_to(path)
    load_miniature(folder=snapshot).save_pretrained(snapshot, max_shard_size="1MB")
    assert contents(source) == before
    assert report(diffusers.DiffusionPipeline.from_pretrained(snapshot)).components["transformer"].method == "omni_fp8"


class Custom(diffusers.DiffusionPipeline):
    def __init__(self, transformer, strength):
        self.register_modules(transformer=transformer)
        self.strength = strength


@pytest.mark.parametrize("config", [None, FP8Config()], ids=["dense", "quantized"])
def test_a_pipeline_with_an_unregistered_argument_saves(config, checkpoint, make_subject, tmp_path):
    make_subject("flux2", "fp8")  # Saving is wrapped from the first quantized load on.
    kind, folder = checkpoint("flux2")
    pipeline = Custom(kind.from_pretrained(folder, quantization_config=config), 0.5)
    pipeline.save_pretrained(tmp_path)
    reloaded = kind.from_pretrained(tmp_path / "transformer")
    assert torch.equal(reloaded.proj_out.weight, pipeline.transformer.proj_out.weight)
    assert report(reloaded).components["model"].method == report(pipeline).components["transformer"].method


def test_a_relative_folder_is_written_where_mkdtemp_gives_absolute_paths(tmp_path, monkeypatch):
    """As it does from Python 3.12 on."""
    monkeypatch.chdir(tmp_path)
    make = tempfile.mkdtemp
    monkeypatch.setattr(tempfile, "mkdtemp", lambda **options: str(Path(make(**options)).absolute()))
    with staged(Path("saved")) as new:
        (new / "file").write_text("whole")
    assert contents(tmp_path / "saved") == {Path("file"): b"whole"}
