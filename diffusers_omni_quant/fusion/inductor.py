"""How Inductor is set up for a block. Importing it takes a second, so this is imported for the first compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import _inductor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files


class RoundOnce(CustomGraphPass):
    """q, k and v each round the same input, and Inductor merges no repeated operation of an inference graph."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        first: dict[tuple[Any, ...], torch.fx.Node] = {}
        for node in graph.find_nodes(op="call_function", target=torch.ops.omni_quant.quantize_tokens.default):
            if (earlier := first.setdefault((*node.args, *node.kwargs.items()), node)) is not node:
                node.replace_all_uses_with(earlier)
                graph.erase_node(node)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


OPTIONS = {
    # Inductor would time several forms of each kernel, which takes seconds and gives each process other bits.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "post_grad_custom_pre_pass": RoundOnce(),  # The graph changes no tensor in place at this stage.
}


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
    return _inductor.compile(graph, list(inputs), OPTIONS)
