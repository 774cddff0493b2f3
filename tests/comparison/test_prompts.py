import pytest

from diffusers_omni_quant.comparison.prompts import read_prompts

PROMPTS = ["a café, at “dusk”", '#1 "red" circle; on blue']
TEXT = "\n".join(PROMPTS)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        ("\ufeff" + TEXT).encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r\n").encode() + b"\r\n\x1a",
        TEXT.replace("\n", "\r").encode(),
        ("\n \n" + TEXT.replace("\n", " \t\n\n\u00a0\ufeff") + "\n\n").encode(),
        TEXT.replace("é", "e\u0301").replace(" ", "\u00a0").encode(),
    ],
    ids=["utf-8", "bom", "utf-16", "utf-16-be", "utf-32", "unmarked", "dos", "cr", "padded", "lookalikes"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "prompts.txt").write_bytes(data)
    assert read_prompts(path) == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("prompts.txt", b" \n\n", "holds no prompts"),
        ("prompts.txt", "a fox\n雪中的狐狸".encode("gbk"), "is not UTF-8 text, from line 2"),
        ("prompts.txt", TEXT.encode("cp1252"), "is not UTF-8 text, from line 1"),
        ("prompts.txt", b"a fox\0\0", "NUL bytes"),
        ("prompts.csv", b"id,prompt\n1,a fox", "one prompt on each line"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, data, cause):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_prompts(path)
