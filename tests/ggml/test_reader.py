import sys
from pathlib import Path

import numpy as np
import pytest

from diffusers_omni_quant.weights.checkpoints.files import open_gguf
from diffusers_omni_quant.weights.sources import File, locate
from tests.support.gguf_files import write_gguf


def read_header(path):
    return open_gguf(locate(path, ".gguf"))


def write_split(folder, names="abc"):
    tensors = {name: np.full(8, ord(name), np.float32) for name in names}
    write_gguf(folder / "m.gguf", tensors, architecture="llama", tensors_per_part=1)
    return sorted(folder.iterdir())


def test_any_part_gives_the_whole_file(tmp_path):
    for part in write_split(tmp_path):
        header = read_header(part)
        assert header.metadata["general.architecture"] == "llama"
        assert [tensor.read()[0] for tensor in header.tensors.values()] == list(b"abc")


def test_missing_part(tmp_path):
    first, second, _ = write_split(tmp_path)
    second.unlink()
    with pytest.raises(FileNotFoundError, match=second.name):
        read_header(first)


def test_renamed_part(tmp_path):
    renamed = write_split(tmp_path)[1].rename(tmp_path / "m.gguf")
    with pytest.raises(ValueError, match="is part 2 of 3"):
        read_header(renamed)


@pytest.mark.parametrize(("names", "cause"), [("xy", "is part 2 of 2"), ("xaz", "repeats tensor 'a'")])
def test_part_of_another_file(names, cause, tmp_path):
    parts = write_split(tmp_path / "ours")
    write_split(tmp_path / "theirs", names)[1].replace(parts[1])
    with pytest.raises(ValueError, match=cause):
        read_header(parts[0])


def test_a_folder_is_not_a_file(tmp_path):
    with pytest.raises(OSError, match=r"no \.gguf file"):
        read_header(tmp_path)


@pytest.mark.parametrize(("offset", "nbytes"), [(0, 100_000), (4097, 70_001), (99_999, 1), (200_000, 0)])
def test_read_bytes_copies_any_range(offset, nbytes, tmp_path):
    contents = np.random.default_rng(0).bytes(100_000)
    (tmp_path / "data").write_bytes(contents)
    data = File.at(tmp_path / "data").read(offset, nbytes)
    assert data.numpy().tobytes() == contents[offset : offset + nbytes]
    assert data.data_ptr() % 16 == 0
    if sys.platform == "linux":
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_read_bytes_past_the_end(tmp_path):
    (tmp_path / "data").write_bytes(bytes(10))
    with pytest.raises(ValueError, match="cut off"):
        File.at(tmp_path / "data").read(8, 3)
