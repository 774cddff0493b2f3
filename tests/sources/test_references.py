from pathlib import Path

import pytest

from tests.support.references import resolve


def test_local_paths(folder_of, tmp_path, monkeypatch, hub):
    file = folder_of("unet/m.gguf", "unet/._m.gguf") / "unet/m.gguf"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for reference in (file, str(file), "~/models/unet/m.gguf", Path("~/models"), "models/unet", "models/unet/m.gguf"):
        assert resolve(reference, ".gguf") == file
    assert not hub.requests


@pytest.mark.parametrize(
    "reference", ["x.gguf", "models/x.gguf", "models/unet/x.gguf", "./a/b/x.gguf", "/a/b/x.gguf", Path("a/b/x.gguf")]
)
def test_mistyped_local_path_stays_off_the_hub(reference, folder_of, tmp_path, monkeypatch, hub):
    folder_of("unet/m.gguf")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"x\.gguf"):
        resolve(reference, ".gguf")
    assert not hub.requests


def test_unknown_repository_mentions_both_readings(hub):
    with pytest.raises(FileNotFoundError, match=r"modles/unet is neither a folder .* nor a Hub repository"):
        resolve("modles/unet/m.gguf", ".gguf")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://huggingface.co/owner/repo/blob/main/sub/new%20m-Q4_0.gguf", "sub/new m-Q4_0.gguf"),
        ("https://huggingface.co/owner/repo/resolve/v1/old.gguf?download=true", "old.gguf"),
        ("https://huggingface.co/owner/repo/blob/refs%2Fpr%2F3/old.gguf", "old.gguf"),
        ("https://huggingface.co/owner/repo/resolve/refs/pr/3/old.gguf", "old.gguf"),
        ("https://huggingface.co/owner/repo/tree/main/sub", "sub/new m-Q4_0.gguf"),
        ("hf.co/owner/repo:Q4_0", "sub/new m-Q4_0.gguf"),
        ("{endpoint}/owner/repo/blob/v1/old.gguf", "old.gguf"),
    ],
)
def test_pasted_urls(url, expected, folder_of, hub):
    hub.add("owner/repo", folder_of("sub/new m-Q4_0.gguf", "m-Q8_0.gguf"))
    for revision in ("v1", "refs/pr/3"):
        hub.add("owner/repo", folder_of("old.gguf", at="old"), revision=revision)
    assert resolve(url.format(endpoint=hub.url), ".gguf").read_text() == expected


@pytest.mark.parametrize("reference", ["", "https://models.invalid/owner/repo/blob/main/m.gguf", "hf.co/owner"])
def test_other_text_is_refused_without_a_request(reference, hub):
    with pytest.raises(ValueError, match="Hugging Face Hub"):
        resolve(reference, ".gguf")
    assert not hub.requests
