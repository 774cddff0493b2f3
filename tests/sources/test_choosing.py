import pytest

from tests.support.references import find_mmproj, resolve

PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = [
    *("m-Q4_K.gguf", "m-Q4_K_M.gguf", "m_q4_k_s.gguf", "m-UD-Q4_K_XL.gguf", "m.Q5_K_M.gguf", "m-IQ2_XXS.gguf"),
    *("m-F16.gguf", "m-BF16.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf", "README.md"),
    *("HighNoise/m-Q6_K.gguf", "LowNoise/m-Q6_K.gguf", *PARTS),
]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (":Q4_K", "m-Q4_K.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":Q4_K_S", "m_q4_k_s.gguf"),
        (":UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":F16", "m-F16.gguf"),
        ("/LowNoise:Q6_K", "LowNoise/m-Q6_K.gguf"),
        ("/HighNoise/", "HighNoise/m-Q6_K.gguf"),
        ("/HighNoise/m-Q6_K.gguf", "HighNoise/m-Q6_K.gguf"),
        (":Q8_0", PARTS[0]),
        (f"/{PARTS[1]}", PARTS[0]),
    ],
)
def test_picks_and_downloads_the_exact_file(place_of, hub, ending, expected):
    assert resolve(place_of(*FILES) + ending, ".gguf").read_text() == expected
    assert hub.downloads() <= ({*PARTS} if expected in PARTS else {expected})


@pytest.mark.parametrize(
    ("ending", "error", "listed"),
    [
        ("", ValueError, ["m-Q4_K.gguf", "m-F16.gguf"]),
        (":Q6_K", ValueError, ["HighNoise/m-Q6_K.gguf", "LowNoise/m-Q6_K.gguf"]),
        (":Q5_K", FileNotFoundError, ["m.Q5_K_M.gguf"]),
        (":IQ2", FileNotFoundError, ["m-IQ2_XXS.gguf"]),
        ("/m-Q4_KM.gguf", FileNotFoundError, ["m-Q4_K_M.gguf"]),
        ("/m-F16.gguf:Q4_K", ValueError, ["Leave it out"]),
    ],
)
def test_ambiguous_or_absent_lists_the_candidates(place_of, hub, ending, error, listed):
    with pytest.raises(error) as raised:
        resolve(place_of(*FILES) + ending, ".gguf")
    assert all(name in str(raised.value) for name in listed)
    assert "mmproj-" not in str(raised.value)
    assert not hub.downloads()


def test_the_only_model_needs_no_type(place_of):
    place = place_of("m-Q4_0.gguf", "mmproj-F16.gguf", "m-fp8.safetensors")
    assert resolve(place, ".gguf").name == "m-Q4_0.gguf"
    assert resolve(place, ".safetensors").name == "m-fp8.safetensors"


def test_split_parts_end_up_side_by_side(place_of):
    first = resolve(place_of(*PARTS), ".gguf")
    assert sorted(path.read_text() for path in first.parent.iterdir()) == PARTS


def test_missing_part_is_named_before_any_download(place_of, hub):
    with pytest.raises(FileNotFoundError, match="00002-of-00002"):
        resolve(place_of(PARTS[0]), ".gguf")
    assert not hub.downloads()


@pytest.mark.parametrize(
    ("projectors", "expected"),
    [
        ([], None),
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"], "mmproj-F16.gguf"),
        (["Qwen-7B.mmproj-Q8_0.gguf", "Qwen-7B.mmproj-f32.gguf"], "Qwen-7B.mmproj-f32.gguf"),
        (["mmproj-Gemma-F16.gguf", "mmproj-Qwen-7B-Q8_0.gguf", "mmproj-Qwen-3B-F16.gguf"], "mmproj-Qwen-7B-Q8_0.gguf"),
    ],
)
def test_finds_the_projector(place_of, projectors, expected):
    found = find_mmproj(place_of("Qwen-7B-Q4_K_M.gguf", *projectors) + "/Qwen-7B-Q4_K_M.gguf")
    assert (found and found.read_text()) == expected


def test_finds_the_projector_above_a_split_model(place_of):
    assert find_mmproj(place_of(*FILES) + ":Q8_0").name == "mmproj-F16.gguf"


def test_does_not_guess_between_projectors(place_of):
    with pytest.raises(ValueError, match=r"(?s)mmproj-a-F16.*mmproj-b-F16"):
        find_mmproj(place_of("m-Q4_0.gguf", "mmproj-a-F16.gguf", "mmproj-b-F16.gguf"))


@pytest.mark.parametrize(("ending", "expected"), [("", "F16"), (":bf16", "BF16"), ("/mmproj-BF16.gguf", "BF16")])
def test_projector_by_reference(place_of, ending, expected):
    assert resolve(place_of(*FILES) + ending, ".gguf", mmproj=True).name == f"mmproj-{expected}.gguf"
