"""A save never harms what is in its folder."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import accelerate
import diffusers
import peft
import pytest
import torch

from diffusers_omni_quant import FP8Config, export_gguf, fit, miniature, report
from diffusers_omni_quant.cli import main
from diffusers_omni_quant.common.staging import PREFIX, staged
from diffusers_omni_quant.common.switching import JOURNAL, recover
from diffusers_omni_quant.weights.sources import locate
from tests.support import simulated_gpu
from tests.support.shallow import SHALLOW

from .subjects import draw, load_miniature

pytestmark = pytest.mark.filterwarnings("ignore:This save replaces")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits and fork")


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@contextlib.contextmanager
def full_disk(room=20_000):
    import resource

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(SHALLOW, tmp_path / "model", ignore=shutil.ignore_patterns("__*"))


@posix
@pytest.mark.parametrize("part", ["", "transformer", "text_encoder"])
def test_a_full_disk_leaves_the_folder_as_it_was(part, source):
    pipeline = load_miniature(folder=source)
    pipeline.transformer.save_pretrained(source / "transformer", max_shard_size="1MB")
    before, saved = contents(source), getattr(load_miniature("gguf"), part) if part else load_miniature("gguf")
    with full_disk(), pytest.raises(OSError, match="disk is full"):
        saved.save_pretrained(source / part)
    assert contents(source) == before


@posix
def test_a_full_disk_keeps_the_old_picture_and_the_old_export(tmp_path, capsys):
    for name in ("a.png", "a.gguf"):
        (tmp_path / name).write_text("old")
    before, flags = contents(tmp_path), ["--prompt", "a", "--steps", "1", "--height", "64", "--width", "64"]
    with full_disk(room=500):
        assert main(["generate", str(miniature.PATH), *flags, "--out", str(tmp_path / "a.png"), "--overwrite"]) == 2
    assert "disk is full" in capsys.readouterr().err
    with full_disk(), pytest.raises(OSError, match="disk is full"):
        export_gguf(SHALLOW, tmp_path / "a.gguf", quant_type="Q8_0", overwrite=True)
    assert contents(tmp_path) == before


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


@posix
@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize("number", range(1, 6))
def test_what_a_kill_left_never_overrules_a_later_write(number, written, tmp_path, monkeypatch, recwarn):
    in_child(lambda: at_rename(number, lambda: os._exit(9), monkeypatch) or write(tmp_path, "new"))
    (tmp_path / "outdated").unlink(missing_ok=True)
    for name in ("config.json", "part/weights"):
        (tmp_path / name).write_text("written since")
    recover(tmp_path)
    assert (tmp_path / "config.json").read_text() == (tmp_path / "part/weights").read_text() == "written since"
    assert not (tmp_path / "outdated").exists()
    if number > 1:
        assert next(tmp_path.glob("interrupted-save-*/old/config.json")).read_text() == "old"
        assert "interrupted-save-" in str(recwarn.pop(UserWarning).message)


@posix
@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize("part", ["", "transformer", "text_encoder"])
def test_a_folder_loads_as_it_did_after_a_kill(part, source, monkeypatch):
    def killed():
        at_rename(8, lambda: os._exit(9), monkeypatch)
        with staged(source) as new:
            for path in SHALLOW.glob("[!_]*/*"):
                (new / path.parent.name).mkdir(exist_ok=True)
                (new / path.parent.name / path.name).write_text("new")
            (new / "model_index.json").write_text("new")

    pipeline = diffusers.DiffusionPipeline.from_pretrained(source)
    in_child(killed)
    assert not (source / "model_index.json").exists()
    type(getattr(pipeline, part, pipeline)).from_pretrained(source / part)
    assert all(
        (source / path).read_bytes() == data for path, data in contents(SHALLOW).items() if path.suffix == ".json"
    )


@posix
@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize("number", range(1, 6))
def test_a_copy_of_a_killed_save_is_put_back_too(number, written, tmp_path, tmp_path_factory, monkeypatch):
    in_child(lambda: at_rename(number, lambda: os._exit(9), monkeypatch) or write(tmp_path, "newer"))
    copy = shutil.copytree(tmp_path, tmp_path_factory.mktemp("copy") / "model", copy_function=shutil.copy)
    (link := copy.with_name("link")).symlink_to(copy / "part")
    with pytest.warns(UserWarning, match="old files are back"):
        recover(link)
    shutil.rmtree(*copy.glob("interrupted-save-*"))
    assert contents(copy).items() >= written.items()


@posix
@pytest.mark.filterwarnings("ignore:This process")
def test_naming_a_file_undoes_a_killed_export_of_two(tmp_path, monkeypatch):
    def export(text):
        with staged(tmp_path) as new:
            for name in ("w.gguf", "w-transformer_2.gguf"):
                (new / name).write_text(text)

    export("old")
    in_child(lambda: at_rename(4, lambda: os._exit(9), monkeypatch) or export("new"))
    assert not (tmp_path / "w.gguf").exists()
    assert locate(tmp_path / "w.gguf", ".gguf")
    assert [path.read_text() for path in tmp_path.glob("*.gguf")] == ["old", "old"]


@posix
def test_a_dequantized_or_only_placed_pipeline_saves_as_safely(source):
    pipeline = load_miniature(folder=source)
    pipeline.save_pretrained(source, max_shard_size="1MB")
    before = contents(source)
    for model in (pipeline.transformer, pipeline.text_encoder):
        model.dequantize()
    with full_disk(), pytest.raises(OSError, match="disk is full"):
        pipeline.save_pretrained(source)
    with simulated_gpu():
        placed = fit(diffusers.DiffusionPipeline.from_pretrained(SHALLOW))
        with_adapter("text_encoder", "q_proj")(placed)
        with pytest.raises(ValueError, match="text_encoder has adapters"):
            placed.save_pretrained(source)
    assert contents(source) == before


def test_an_adapter_in_the_folder_is_neither_deleted_nor_added_to_the_next_save(tmp_path):
    with_adapter("text_encoder", "q_proj")(trained := load_miniature())
    trained.text_encoder.save_pretrained(tmp_path / "text_encoder")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="holds an adapter"):
        load_miniature().save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_journal_moves_nothing_outside_its_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / JOURNAL).write_text('{"stage": "s", "moves": [["../planted", "file", null]]}')
    with pytest.raises(OSError, match=f"delete .*{JOURNAL}"):
        diffusers.DiffusionPipeline.from_pretrained(folder)


@pytest.mark.parametrize("place", ["", "part"])
def test_a_second_writer_waits_for_the_switch_of_the_first(place, written, tmp_path, monkeypatch):
    def second():
        with staged(tmp_path / place) as new:
            ready.set()
            go.wait()
            (new / ("weights" if place else "config.json")).write_text("second")

    def stall(*paths):
        if not go.is_set():
            go.set()
            thread.join(0.3)
        return rename(*paths)

    ready, go, rename, thread = threading.Event(), threading.Event(), Path.rename, threading.Thread(target=second)
    thread.start()
    ready.wait()
    monkeypatch.setattr(Path, "rename", stall)
    write(tmp_path, "first")
    thread.join()
    texts = [(tmp_path / name).read_text() for name in ("config.json", "part/weights")]
    assert texts == (["first", "second"] if place else ["second", "first"]) and not list(tmp_path.rglob(".*"))


def test_a_folder_in_a_file_s_way_is_kept_and_so_are_permissions(written, tmp_path):
    (tmp_path / "config.json").chmod(0o600)
    mode = (tmp_path / "config.json").stat().st_mode
    with pytest.raises(IsADirectoryError), staged(tmp_path) as new:
        (new / "part").write_text("new")
    assert contents(tmp_path) == written
    write(tmp_path, "new")
    assert (tmp_path / "config.json").stat().st_mode == mode


def test_a_save_keeps_another_library_s_weights_and_names_the_package(tmp_path, recwarn):
    (tmp_path / "model.safetensors").write_text("mine")
    load_miniature().transformer.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    assert '"requires": "diffusers_omni_quant"' in (tmp_path / "config.json").read_text()


def with_adapter(name, target):
    return lambda pipe: getattr(pipe, name).add_adapter(peft.LoraConfig(r=2, target_modules=[target]))


def with_changed_copy(pipe):
    pipe.transformer.dequantize().fuse_qkv_projections()
    pipe.transformer.transformer_blocks[0].attn.to_qkv.weight.data += 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_adapter("text_encoder", "q_proj"), "text_encoder has adapters"),
        (with_adapter("transformer", "x_embedder"), "transformer has adapters"),
        (lambda pipe: accelerate.cpu_offload(pipe.vae, "cpu"), "vae is offloaded"),
        (lambda pipe: pipe.transformer.transformer_blocks[0].attn.to_q.make_dense(), "to_q is not what"),
        (lambda pipe: pipe.transformer.single_transformer_blocks.pop(-1), "is not what"),
        (with_changed_copy, "to_qkv of transformer has changed"),
    ],
)
def test_a_pipeline_that_would_not_load_again_is_refused(change, cause, tmp_path):
    change(pipeline := load_miniature())
    with pytest.raises(ValueError, match=cause):
        pipeline.save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_fused_projections_save_right(tmp_path):
    pipeline = load_miniature()
    expected = draw(pipeline)
    pipeline.transformer.fuse_qkv_projections()
    pipeline.vae.fuse_qkv_projections()
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(draw(diffusers.DiffusionPipeline.from_pretrained(tmp_path, dtype=torch.float32)), expected)


def test_a_modular_pipeline_is_saved_whole_and_its_index_names_the_folder(tmp_path):
    pipeline = diffusers.Flux2AutoBlocks().init_pipeline()
    pipeline.update_components(transformer=load_miniature().transformer)
    pipeline.save_pretrained(str(tmp_path))
    assert PREFIX not in (tmp_path / "modular_model_index.json").read_text() + str(pipeline.config)
    reloaded = diffusers.ModularPipeline.from_pretrained(str(tmp_path))
    reloaded.load_components(["transformer"])
    assert report(reloaded.transformer).components["model"].method == "omni_fp8"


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
