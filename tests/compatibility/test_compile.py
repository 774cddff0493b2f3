import logging
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

from diffusers_omni_quant import GGUFConfig
from diffusers_omni_quant.layers import LowRank
from tests.support.models import relative_error, run

from .subjects import EXACT, stock_blocks, twin_of

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    # pytest's handlers on this logger make Dynamo print every graph.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=8):
        yield
    torch.compiler.reset()


class Graphs(CompileCounterWithBackend):
    def __init__(self, backend="eager"):
        super().__init__(backend)

    def calls(self, operation):
        return any(f"omni_quant.{operation}" in str(node.target) for g in self.graphs for node in g.graph.nodes)

    def check_operations(self, subject):
        assert self.calls("activate") == subject.fused
        for product in ("fp8", "int8"):
            assert self.calls(f"{product}_gemm") == (product in subject.backend)


# Tracing is slow, so these cover each host with each forward, and each backend at least once.
@pytest.mark.parametrize(
    ("name", "backend", "fused"),
    [
        ("flux2", "fp8", False),
        ("flux2", "gguf_int8", True),
        ("mistral3", "int8", True),
        ("mistral3", "gguf", False),
    ],
)
def test_a_whole_model_is_one_graph(make_subject, name, backend, fused):
    subject, graphs = make_subject(name, backend, fused), Graphs()
    subject.run()  # transformers takes a lock, which Dynamo cannot trace, on the first call for hidden states.
    subject.check(torch.compile(subject.model, backend=graphs, fullgraph=True))
    assert graphs.frame_count == 1
    graphs.check_operations(subject)


@pytest.mark.parametrize(("backend", "fused"), [("int8", True), ("gguf", False)])
def test_repeated_blocks_with_a_lora_need_one_graph_a_class_at_any_resolution(make_subject, backend, fused):
    transformer = make_subject("flux2", backend, fused)
    plain, graphs = transformer.run(), Graphs()
    transformer.load_lora()
    transformer.model.compile_repeated_blocks(backend=graphs, fullgraph=True, dynamic=True)
    transformer.check(unlike=plain)
    for side in (3, 5, 7):
        transformer.check(side=side)
    assert graphs.frame_count == 2
    graphs.check_operations(transformer)
    transformer.check_fused()


def test_hot_swapping_compiles_nothing(make_subject):
    subject, graphs = make_subject("flux2", "gguf_fp8"), Graphs("aot_eager")
    subject.each_pipeline("enable_lora_hotswap", target_rank=8)
    subject.load_lora(rank=8)
    subject.model.compile_repeated_blocks(backend=graphs, fullgraph=True)
    first = subject.check()
    subject.load_lora(seed=2, rank=4, hotswap=True)
    subject.check(unlike=first)
    assert graphs.frame_count == 2


def test_compiled_blocks_notice_an_adapter_that_is_fused_later(make_subject):
    subject = make_subject("flux2", "gguf")
    subject.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    plain = subject.check()
    subject.load_lora()
    subject.each_pipeline("fuse_lora")
    subject.each_pipeline("unload_lora_weights")
    subject.check(unlike=plain)


def test_more_block_types_than_the_recompile_limit(loud_checkpoint, device):
    """Published files give each block its own mix of types, and each mix is a graph."""
    types = ("Q4_0", "Q5_0", "Q8_0", "Q8_0")
    model_class, folder = loud_checkpoint("flux2", num_single_layers=len(types))
    layer_types = {f"single_transformer_blocks.{index}": kind for index, kind in enumerate(types)}
    config = GGUFConfig(quant_type="Q8_0", layer_types=layer_types, compute="exact")
    model = model_class.from_pretrained(folder, dtype=torch.float32, quantization_config=config).to(device)
    twin, graphs = twin_of(model, folder), Graphs()
    torch._dynamo.config.recompile_limit = 2
    model.compile_repeated_blocks(backend=graphs, fullgraph=True)
    assert relative_error(run(model, "flux2", device), run(twin, "flux2", device)) < EXACT
    assert graphs.frame_count == 4  # The double block, and three kinds of single block.


@pytest.mark.parametrize(("name", "backend"), [("qwen_image", "int8"), ("z_image", "fp8")])
def test_other_families_compile_fused(make_subject, name, backend):
    subject, graphs = make_subject(name, backend), Graphs("aot_eager")
    eager = subject.run()
    subject.model.compile_repeated_blocks(backend=graphs, fullgraph=True)
    assert relative_error(subject.check(), eager) < 1e-2
    graphs.check_operations(subject)
    assert stock_blocks(subject.model) == set()


def test_compiled_blocks_under_group_offload(make_subject, device):
    subject, graphs = make_subject("flux2", "gguf"), Graphs()
    subject.model.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)
    subject.model.compile_repeated_blocks(backend=graphs)
    assert torch.equal(subject.check(), subject.run())
    graphs.check_operations(subject)


def test_the_devices_own_choice_of_path_compiles(make_subject, monkeypatch):
    monkeypatch.undo()  # Of `fast_paths`, whose stand-ins are simpler to trace than the probes.
    subject, graphs = make_subject("mistral3", "fp8"), Graphs()
    decoder, x = subject.model.model.language_model, torch.randn(1, 5, 256, device=subject.device)
    layer, rotation = decoder.layers[0], decoder.rotary_emb(x, torch.arange(5, device=subject.device)[None])
    with torch.no_grad():
        compiled = torch.compile(layer, backend=graphs, fullgraph=True)
        assert torch.equal(compiled(x, position_embeddings=rotation), layer(x, position_embeddings=rotation))
    assert graphs.calls("fp8_gemm") == (layer.mlp.up_proj.product_obstacle(subject.device) is None)


def test_gradients_pass_through_compiled_layers(make_subject, device):
    subject = make_subject("flux2", "fp8")
    layer, dense = (model.transformer_blocks[0].attn.to_q for model in subject.both)
    x = torch.randn(2, 5, layer.in_features, device=device, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    actual, expected = (torch.autograd.grad(f(x).square().sum(), x)[0] for f in (compiled, dense))
    assert relative_error(actual, expected) < EXACT


@pytest.mark.parametrize(
    "backend", ["int8", *(pytest.param(backend, marks=pytest.mark.gpu) for backend in ("fp8", "gguf", "gguf_int8"))]
)
def test_inductor(make_subject, backend):
    subject = make_subject("flux2", backend)
    subject.model.compile_repeated_blocks(fullgraph=True, dynamic=True)
    plain = subject.check()
    subject.check(side=6)
    if torch.cuda.is_available():
        subject.load_lora()
        subject.check(unlike=plain)


def test_inductor_adds_adapters_without_copying_the_output(make_subject, device):
    layer = make_subject("flux2", "gguf").model.transformer_blocks[0].attn.to_q  # Its product is dense.
    width, x = layer.in_features, torch.randn(2, 5, layer.in_features, device=device)
    terms = [LowRank(torch.randn(4, width).to(x), torch.randn(width, 4).to(x), scaling) for scaling in (0.5, -2.0)]
    with torch.no_grad():
        expected = layer(x) + sum(scaling * x @ down.T @ up.T for down, up, scaling in terms)
        layer.low_rank = terms
        actual, (code,) = run_and_get_code(torch.compile(layer, fullgraph=True), x)
    assert relative_error(actual, expected) < 1e-5
    # A copy would be an `addmm` into a new buffer, or a kernel of Inductor's own.
    assert not re.search(r"extern_kernels\.addmm|(cpp|triton_poi)_fused", code)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "fused"), [("flux2", True), ("flux2", False), ("mistral3", True)])
def test_inductor_on_a_whole_model(make_subject, name, fused):
    subject = make_subject(name, "fp8", fused)
    subject.run()
    subject.check(torch.compile(subject.model, fullgraph=True))
