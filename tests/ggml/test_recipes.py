import pytest

from diffusers_omni_quant.ggml import ENCODABLE, FORMATS, RECIPES, file_type, fitting_type, type_for

ROLES = ("other", "value", "qkv", "down")


def bits(ggml_type):
    return 8 * FORMATS[ggml_type].block_bytes / FORMATS[ggml_type].block_size


def test_mixes_and_plain_types():
    assert [type_for("Q4_K_M", role) for role in ROLES] == ["Q4_K", "Q6_K", "Q5_K", "Q6_K"]
    assert {type_for("Q4_0", role) for role in ROLES} == {"Q4_0"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_never_goes_below_the_type_in_its_name(recipe):
    assert type_for(recipe, "other") == recipe[:4]
    assert all(
        type_for(recipe, role) in ENCODABLE and bits(type_for(recipe, role)) >= bits(recipe[:4]) for role in ROLES
    )


@pytest.mark.parametrize("ggml_type", ENCODABLE)
def test_fallbacks_fit_and_lose_no_bits(ggml_type):
    assert fitting_type(ggml_type, 3072) == ggml_type
    fallback = fitting_type(ggml_type, 576)
    assert fallback in ENCODABLE and FORMATS[fallback].block_size == 32 and bits(fallback) >= bits(ggml_type)
    assert fitting_type(ggml_type, 3420) is None


def test_file_types_are_those_of_llama_cpp():
    assert [file_type(name) for name in ("F32", "Q8_0", "Q4_K", "Q4_K_M", "Q6_K", "BF16")] == [0, 7, 14, 15, 18, 32]
    assert len({file_type(name) for name in RECIPES}) == len(RECIPES)


def test_unknown_names_list_the_choices():
    with pytest.raises(ValueError, match="Q4_K_M"):
        type_for("Q4_K_XL", "other")
    with pytest.raises(ValueError, match="qkv"):
        type_for("Q4_K", "query")
