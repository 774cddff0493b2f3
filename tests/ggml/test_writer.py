import weakref

import gguf
import pytest
import torch

from diffusers_omni_quant.ggml import PendingTensor, write_file
from tests.support.gguf_files import random_blocks


def ones(name="a", produce=lambda: torch.ones(4)):
    return PendingTensor(name, "F32", (4,), produce)


def test_gguf_reads_what_was_written(tmp_path):
    contents = {
        "packed": ("Q6_K", (3, 256), torch.from_numpy(random_blocks("Q6_K", 3, 256))),
        "long." * 25: ("F32", (4, 3, 1, 2, 2), torch.randn(4, 3, 1, 2, 2, requires_grad=True)),
        "marker": ("F32", (0,), torch.zeros(0)),
        "transposed": ("BF16", (5, 3), torch.randn(3, 5).bfloat16().T),
        "strided": ("F16", (3,), torch.randn(6).half()[::2]),
    }
    metadata = {"general.architecture": "flux", "general.file_type": 15, "shape": (3072, 64), "on": True, "low": -1}
    pending = [
        PendingTensor(name, kind, shape, lambda data=data: data) for name, (kind, shape, data) in contents.items()
    ]
    write_file(tmp_path / "new/m.gguf", metadata, pending, overwrite=False)

    reader = gguf.GGUFReader(tmp_path / "new/m.gguf")
    assert {key: reader.fields[key].contents() for key in metadata} == metadata | {"shape": [3072, 64]}
    assert reader.fields["general.file_type"].types == [gguf.GGUFValueType.UINT32]
    assert reader.fields["shape"].types == [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT32]
    for tensor, (name, (kind, shape, data)) in zip(reader.tensors, contents.items(), strict=True):
        assert (tensor.name, tensor.tensor_type.name, tuple(tensor.shape[::-1])) == (name, kind, shape)
        assert tensor.data.tobytes() == data.detach().contiguous().view(torch.uint8).numpy().tobytes()


def test_holds_one_tensor_at_a_time(tmp_path):
    storages = []

    def produce():
        assert all(storage() is None for storage in storages)
        data = torch.ones(4)
        storages.append(weakref.ref(data.untyped_storage()))
        return data

    write_file(tmp_path / "m.gguf", {}, [ones(name, produce) for name in "abc"], overwrite=False)
    assert len(storages) == 3


def test_overwrites_only_when_asked(tmp_path):
    path = tmp_path / "m.gguf"

    def produce_and_collide():
        path.write_text("theirs")
        return torch.ones(4)

    for produce in (produce_and_collide, pytest.fail):
        with pytest.raises(FileExistsError, match=r"m\.gguf"):
            write_file(path, {}, [ones(produce=produce)], overwrite=False)
        assert path.read_text() == "theirs"
    write_file(path, {}, [ones()], overwrite=True)
    assert [tensor.name for tensor in gguf.GGUFReader(path).tensors] == ["a"]


@pytest.mark.parametrize("wrong", [torch.ones(5), torch.ones(8).half()])
def test_a_failure_leaves_the_folder_as_it_was(wrong, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_text("old")
    with pytest.raises(ValueError, match="Tensor 'b' should be 16 bytes"):
        write_file(path, {}, [ones(), ones("b", lambda: wrong)], overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"
