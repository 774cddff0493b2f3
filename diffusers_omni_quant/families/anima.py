"""Anima: Cosmos' transformer, whose names diffusers' converter knows, in one file with a text conditioner."""

import itertools

from .family import Family, Shapes


def _depth(shapes: Shapes) -> dict[str, int]:
    """Some fine-tunes add blocks, and have no repository of their own."""
    count = next(index for index in itertools.count() if f"blocks.{index}.mlp.layer1.weight" not in shapes)
    return {"num_layers": count} if count > 28 and "llm_adapter.embed.weight" in shapes else {}


FAMILY = Family(
    name="Anima",
    models=("CosmosTransformer3DModel",),
    markers=(("llm_adapter.embed.weight", "t_embedding_norm.weight"),),
    bases={"circlestone-labs/Anima-Base-v1.0-Diffusers": {}},
    settings=_depth,
    components={"text_conditioner": "llm_adapter"},
)
