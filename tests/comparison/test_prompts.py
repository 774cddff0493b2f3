import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode() + b"\r\n\x1a",
        TEXT.replace("\n", "\r").encode(),
        ("\n \n" + TEXT.replace("\n", " \t\n\n\u00a0\ufeff") + "\n\n").encode(),
        TEXT.replace("é", "e\u0301").replace(" ", "\u00a0").encode(),
    ],
    ids=["utf-8", "bom", "utf-16", "utf-16-be", "utf-32", "ansi", "dos", "cr", "padded", "lookalikes"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (path := tmp_path / "prompts.txt").write_bytes(data)
    assert read_prompts(path) == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("prompts.txt", b" \n\n", "holds no prompts"),
        ("prompts.txt", "a fox\n雪中的狐狸".encode("gbk"), "is not UTF-8"),
        ("prompts.txt", "a fox".encode("utf-16-le"), "unmarked UTF-16"),
        ("prompts.csv", b"id,prompt\n1,a fox", "one prompt on each line"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, data, cause):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        read_prompts(path)


WORDS = st.sampled_from(
    ["a", "fox", "café", "Köln", "piñata", "“dusk”", "it\u2019s", "50%", "°C", "—", "€5", "(x:1.2)", "É", "à"]
)


@settings(max_examples=300)
@given(
    st.lists(WORDS | st.sampled_from(["雪", "лиса", "🦊", "ő", "µ", "ש"]), min_size=1, max_size=6),
    st.lists(WORDS, min_size=1, max_size=6),
)
def test_short_prompts_are_not_taken_for_another_encoding(tmp_path_factory, any_words, western_words):
    path = tmp_path_factory.getbasetemp() / "prompts.txt"
    for words, encoding in ((any_words, "utf-8"), (any_words, "utf-16"), (western_words, "cp1252")):
        path.write_bytes(" ".join(words).encode(encoding))
        assert read_prompts(path) == [" ".join(words)]
