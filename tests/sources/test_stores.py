import numpy as np
import pytest
from huggingface_hub import constants

from diffusers_omni_quant.weights.checkpoints.files import open_gguf
from diffusers_omni_quant.weights.sources import HubOptions, locate
from tests.support.gguf_files import write_gguf
from tests.support.references import find_mmproj, resolve


@pytest.fixture
def repository(hub, folder_of):
    hub.add("owner/repo", folder_of("m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"))


@pytest.mark.parametrize("how", ["local_files_only", "offline mode", "hub down"])
def test_works_from_the_cache(how, hub, repository, tmp_path, monkeypatch):
    online = HubOptions(cache_dir=tmp_path / "mine")
    model, projector = resolve("owner/repo:Q4_0", ".gguf", online), find_mmproj("owner/repo:Q4_0", online)
    assert model.is_relative_to(tmp_path / "mine")

    hub.requests.clear()
    hub.down = how == "hub down"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline mode")
    options = HubOptions(cache_dir=tmp_path / "mine", local_files_only=how == "local_files_only")
    assert resolve("owner/repo:q4_0", ".gguf", options) == resolve("owner/repo/m-Q4_0.gguf", ".gguf", options) == model
    assert find_mmproj("owner/repo:Q4_0", options) == projector
    with locate("owner/repo:Q4_0", ".gguf", options)[0].open() as (stream, _):
        assert stream.read() == b"m-Q4_0.gguf"
    with pytest.raises(FileNotFoundError, match=r"(?s)local cache.*m-Q4_0\.gguf"):
        resolve("owner/repo:Q8_0", ".gguf", options)
    with pytest.raises(FileNotFoundError, match="load it once online"):
        resolve("owner/other:Q8_0", ".gguf", options)
    assert hub.down or not hub.requests


def test_downloads_again_only_when_forced(hub, repository):
    resolve("owner/repo:Q4_0", ".gguf")
    hub.requests.clear()
    resolve("owner/repo:Q4_0", ".gguf")
    assert not hub.downloads()
    resolve("owner/repo:Q4_0", ".gguf", HubOptions(force_download=True))
    assert hub.downloads() == {"m-Q4_0.gguf"}


def test_gated_repository_needs_the_token(hub, folder_of):
    hub.add("owner/gated", folder_of("m.gguf"), token="letmein")
    with pytest.raises(OSError, match="gated"):
        resolve("owner/gated", ".gguf")
    options = HubOptions(token="letmein")
    with locate("owner/gated", ".gguf", options)[0].open() as (stream, size):
        assert stream.read(size) == b"m.gguf"
    assert resolve("owner/gated", ".gguf", options).read_text() == "m.gguf"
    assert "letmein" not in repr(options)


def test_remote_headers_cost_a_fraction_of_the_file(hub, tmp_path):
    weight = np.zeros((2048, 1024), np.float32)
    write_gguf(tmp_path / "split/m.gguf", {"a": weight, "b": weight}, tensors_per_part=1)
    hub.add("owner/repo", tmp_path / "split")
    header = open_gguf(locate("owner/repo", ".gguf"))
    assert {name: tensor.shape for name, tensor in header.tensors.items()} == {"a": weight.shape, "b": weight.shape}
    assert sum(request.bytes_sent for request in hub.requests) < weight.nbytes / 2
