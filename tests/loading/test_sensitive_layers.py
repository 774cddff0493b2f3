"""The layers that the defaults pack in the released models, against what published files pack."""

import re

import diffusers
import pytest
from accelerate import init_empty_weights

from diffusers_omni_quant import INT8Config
from diffusers_omni_quant.hosts.diffusers.models import blueprint_of
from diffusers_omni_quant.planning.planner import plan_online


@pytest.mark.parametrize(
    ("name", "packed", "weight_only"),
    [
        # ComfyUI's INT8 file packs five layers in each main block, of which one is q, k and v joined.
        ("MiniMaxH3Transformer3DModel", r"transformer_blocks\..*", r".*adaln_proj\.linear"),
        # The others are what the lists of convert_to_quant 1.3.4 come to.
        ("Krea2Transformer2DModel", r"transformer_blocks\..*", ""),
        ("ChromaTransformer2DModel", r"(single_)?transformer_blocks\..*", ""),
        ("WanAnimateTransformer3DModel", r"blocks\..*", ""),
    ],
)
def test_int8_packs_the_main_blocks_and_rounds_no_input_of_a_modulation(name, packed, weight_only):
    if not hasattr(diffusers, name):
        pytest.skip(f"this diffusers has no {name}")
    with init_empty_weights():
        model = getattr(diffusers, name)(num_layers=5)
    layers = plan_online(INT8Config(), blueprint_of(model), {}).layers
    actual = {layer: plan.product for layer, plan in layers.items() if plan.format}
    expected = (layer for layer in layers if re.fullmatch(packed, layer))
    assert actual == {layer: "dense" if re.fullmatch(weight_only, layer) else "int8" for layer in expected}
