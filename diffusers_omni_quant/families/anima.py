"""Anima: Cosmos' transformer, whose names diffusers' converter knows, in one file with a text conditioner."""

import itertools

from .family import Family, Shapes

# In published files, and in exported ones.
_IN_A_BLOCK = ("blocks.{}.mlp.layer1.weight", "transformer_blocks.{}.ff.net.2.weight")
_NORMS = ("t_embedding_norm.weight", "time_embed.norm.weight")


def _depth(shapes: Shapes) -> dict[str, int]:
    """Some fine-tunes add blocks, and have no repository of their own."""
    count = next(index for index in itertools.count() if not any(name.format(index) in shapes for name in _IN_A_BLOCK))
    return {"num_layers": count} if count > 28 and "llm_adapter.embed.weight" in shapes else {}


FAMILY = Family(
    name="Anima",
    models=("CosmosTransformer3DModel",),
    markers=tuple(("llm_adapter.embed.weight", norm) for norm in _NORMS),
    bases={"circlestone-labs/Anima-Base-v1.0-Diffusers": {}},
    settings=_depth,
    components={"text_conditioner": "llm_adapter"},
)
