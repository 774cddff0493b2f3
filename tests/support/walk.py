"""A state machine that does to a small FLUX.1 pipeline what users do, and the same to its dense twin.

After every step the two must draw the same picture. A step may meet a fault, and then happens whole or not at all.
"""

import contextlib
import functools
import inspect
import itertools
import os
import random
import shutil
import tempfile
from pathlib import Path

import accelerate
import diffusers
import hypothesis
import pytest
import safetensors.torch
import torch
from hypothesis import strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from diffusers_omni_quant import GGUFConfig, export_gguf, pipeline_config, quantize, report
from diffusers_omni_quant.layers import packed_layers
from examples.benchmarks.random_calls import Sizes, call_for
from tests.support.faults import ADAPTERS, OURS, Fault
from tests.support.models import relative_error
from tests.support.pipelines import build_pipeline, picture

MODELS = ("transformer", "text_encoder", "text_encoder_2")
# With exact products, so that the twin can be held to float32's rounding.
SPECS = [
    {"method": "Q8_0", "compute": "exact"},
    {"method": "int8", "activation_scheme": "none"},
    {"transformer": {"method": "fp8", "activation_scheme": "none", "attention": "sparse"}},
]
TOLERANCE = 2e-3
EITHER = (False, True)
# A component, the kind of its file, and its settings.
FILES = [
    ("transformer", "gguf", {"method": "gguf", "compute": "exact"}),
    ("transformer", "safetensors", SPECS[1]),
    ("text_encoder", "safetensors", SPECS[0]),
    ("vae", "safetensors", {"method": "none"}),
]


def step(when=lambda self: True, weight=1, **choices):
    """Marks a method as a step, with the values that its arguments may take. One named `fault` may get a fault.

    These are not rules of their own, since hypothesis turns most rules off in each walk, and there is time for few.
    """

    def mark(method):
        method.when, method.weight, method.choices = when, weight, choices
        return method

    return mark


def some_fault(dice):
    kind = dice.choice([None, None, None, "interrupt", "interrupt", "memory", "disk"])
    return kind and Fault(kind, int((5000 if kind == "interrupt" else 50) ** dice.random()) - 1)


def run_walk(machine, folder, examples, steps):
    """Seeded, and with no shrinking, which would take minutes: the steps that it prints are short enough.

    The environment variable WALKS asks for more walks.
    """
    build_pipeline("flux1").save_pretrained(folder / "dense")
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("WALKS", examples)),
        stateful_step_count=steps,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():  # diffusers asks for "cpu:0", on which accelerate loses its parameters.
            patch.setattr("diffusers.pipelines.pipeline_utils.get_device", lambda: torch.device("cpu"))
            offload = accelerate.cpu_offload
            patch.setattr(accelerate, "cpu_offload", lambda model, _, **rest: offload(model, "cpu", **rest))
        with_root = type(machine.__name__, (machine,), {"root": folder})
        hypothesis.stateful.run_state_machine_as_test(with_root, settings=settings)


def attempt(fault, action, folders=OURS):
    """Whether the action ran with no fault."""
    with fault.injected(folders) if fault else contextlib.nullcontext():
        action()
    return not (fault and fault.happened)


def adapters_of(pipeline):
    """All that decides what the adapters do, layer by layer."""
    return {
        (component, name): (layer.scaling, layer.merged_adapters, layer.active_adapters, layer.disable_adapters)
        for component in MODELS
        for name, layer in getattr(pipeline, component).named_modules()
        if hasattr(layer, "lora_A")
    }


class Walk(RuleBasedStateMachine):
    root: Path
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def load(self, folder=None, **options):
        return diffusers.FluxPipeline.from_pretrained(folder or self.root / "dense", dtype=torch.float32, **options)

    @initialize(seed=strategies.integers())
    def start(self, seed):
        self.dice = random.Random(seed)
        spec, fault = self.dice.choice([*SPECS, None, None]), some_fault(self.dice)
        hypothesis.note(f"load({spec}, {fault})")
        self.folder, self.names = Path(tempfile.mkdtemp(dir=self.root)), (f"a{n}" for n in itertools.count())
        self.saved_picture, self.offload, self.spec = None, None, spec
        load = functools.partial(self.load, **({"quantization_config": pipeline_config(spec)} if spec else {}))
        if fault:
            attempt(fault, load)
        self.pipe, self.twin = load().to(self.device), self.load().to(self.device)
        self.shapes = {
            f"{component}.{name}": layer.weight.shape
            for component, part in (("transformer", "blocks"), ("text_encoder", "self_attn"))
            for name, layer in getattr(self.twin, component).named_modules()
            if isinstance(layer, torch.nn.Linear) and part in name
        }
        self.follow_rounding()

    @rule(seed=strategies.integers(0, 999))
    def take_a_step(self, seed):
        dice = self.dice = random.Random(f"{self.dice.random()} {seed}")
        methods = [method for _, method in inspect.getmembers(type(self), lambda member: hasattr(member, "when"))]
        methods = [method for method in methods if method.when(self)]
        (method,) = dice.choices(methods, [method.weight for method in methods])
        arguments = {name: dice.choice(values) for name, values in method.choices.items()}
        if "fault" in inspect.signature(method).parameters:
            arguments["fault"] = some_fault(dice)
        hypothesis.note(f"{method.__name__}({arguments})")
        method(self, **arguments)

    def teardown(self):
        if hasattr(self, "folder"):
            shutil.rmtree(self.folder)

    def follow_rounding(self):
        """The twin takes the values of the layers that are packed, which must be close to its own."""
        for component in MODELS:
            for name, layer in packed_layers(getattr(self.pipe, component)).items():
                own, values = getattr(self.twin, component).get_submodule(name).weight, layer.dense_weight()
                assert relative_error(values.to(own.device), own) < 0.05, name
                own.data = values.to(own.device)

    @property
    def is_quantized(self):
        return bool(packed_layers(self.pipe.transformer))

    @property
    def adapters(self):
        return sorted(getattr(self.twin.transformer, "peft_config", {}))

    @property
    def is_fused(self):
        return any(merged for _, merged, *_ in adapters_of(self.twin).values())

    @invariant()
    def draws_the_twins_picture(self):
        assert adapters_of(self.pipe) == adapters_of(self.twin)
        assert self.pipe.get_list_adapters() == self.twin.get_list_adapters()
        assert relative_error(picture(self.pipe), picture(self.twin)) < TOLERANCE

    @step()
    def draw(self, fault):
        if not attempt(fault, lambda: picture(self.pipe)):
            self.pipe.maybe_free_model_hooks()  # diffusers itself leaves a step cache full.

    # Quantizing

    @step(
        lambda self: not self.is_quantized and not self.adapters and self.offload != "sequential", weight=5, spec=SPECS
    )
    def quantize(self, spec, fault):
        if not attempt(fault, lambda: quantize(self.pipe, spec)):
            assert relative_error(picture(self.pipe), picture(self.twin)) < 0.2
            quantize(self.pipe, spec)
        expected = self.load(quantization_config=pipeline_config(spec))
        for name in MODELS:
            assert packed_layers(getattr(self.pipe, name)).keys() == packed_layers(getattr(expected, name)).keys()
        self.spec = spec
        self.follow_rounding()

    @step(lambda self: self.is_quantized and self.offload != "sequential")
    def dequantize(self):
        for name in MODELS:
            if packed_layers(model := getattr(self.pipe, name)):
                model.dequantize()

    # Adapters

    def lora(self, seed, with_encoder):
        generator, weights = torch.Generator().manual_seed(seed), {}
        for name, (rows, columns) in self.shapes.items():
            if with_encoder or name.startswith("transformer"):
                weights[f"{name}.lora_A.weight"] = torch.randn(2, columns, generator=generator) / columns**0.5
                weights[f"{name}.lora_B.weight"] = torch.randn(rows, 2, generator=generator) / 8
        return weights

    def change_adapters(self, change, fault):
        """Only a pipeline of ours is guarded against faults."""
        has_happened = attempt(fault if self.is_quantized else None, lambda: change(self.pipe), ADAPTERS)
        if has_happened or adapters_of(self.pipe) != adapters_of(self.twin):
            change(self.twin)

    @step(lambda self: len(self.adapters) < 2, weight=2, seed=range(9), with_encoder=EITHER)
    def load_lora(self, seed, with_encoder, fault):
        name = next(self.names)
        self.change_adapters(lambda pipe: pipe.load_lora_weights(self.lora(seed, with_encoder), name), fault)

    @step(lambda self: self.is_quantized, with_encoder=EITHER)
    def load_a_broken_lora(self, with_encoder):
        weights = self.lora(0, with_encoder)
        weights[last] = weights[last := list(weights)[-1]][:-3]
        with pytest.raises((RuntimeError, ValueError)):
            self.pipe.load_lora_weights(weights, next(self.names))

    @step(lambda self: self.adapters and not self.is_fused and self.offload is None, seed=range(9))
    def swap_lora(self, seed):
        swap = functools.partial(diffusers.FluxTransformer2DModel.load_lora_adapter, adapter_name=self.adapters[0])
        self.change_adapters(lambda pipe: swap(pipe.transformer, self.lora(seed, False), hotswap=True), None)

    # Not while they are fused: peft would later take them out of the twin's layers at the new scale.
    @step(lambda self: self.adapters and not self.is_fused, count=(1, 2), scale=[1.0, 0.5, -1.0])
    def set_adapters(self, count, scale, fault):
        names = self.adapters[:count]
        self.change_adapters(lambda pipe: pipe.set_adapters(names, scale), fault)

    @step(lambda self: self.adapters and not self.is_fused and self.offload != "sequential", weight=3, scale=[1.0, 0.5])
    def fuse_lora(self, scale, fault):
        self.change_adapters(lambda pipe: pipe.fuse_lora(["transformer", "text_encoder"], lora_scale=scale), fault)

    @step(lambda self: self.adapters, method=["disable_lora", "enable_lora", "unload_lora_weights"])
    def switch_adapters(self, method, fault):
        self.change_adapters(lambda pipe: getattr(pipe, method)(), fault)

    @step(lambda self: self.is_fused)
    def unfuse_lora(self, fault):
        self.change_adapters(lambda pipe: pipe.unfuse_lora(["transformer", "text_encoder"]), fault)

    @step(lambda self: len(self.adapters) > 1 and not self.is_fused)
    def delete_adapter(self, fault):
        name = self.adapters[0]
        self.change_adapters(lambda pipe: pipe.delete_adapters(name), fault)

    @property
    def can_train(self):
        model = self.pipe.transformer
        is_plain = self.offload is None and not (self.is_fused or model.is_cache_enabled)
        return is_plain and any(".lora_" in name and each.requires_grad for name, each in model.named_parameters())

    @step(lambda self: self.can_train, weight=2, checkpointing=EITHER)
    def train(self, checkpointing, fault):
        def gradients(pipe):
            model, sizes = pipe.transformer, Sizes(1, 2, 3, 1, self.device, torch.float32)
            model.enable_gradient_checkpointing() if checkpointing else model.disable_gradient_checkpointing()
            adapters = [each for name, each in model.named_parameters() if ".lora_" in name and each.requires_grad]
            torch.manual_seed(0)
            loss = model(**call_for(model, sizes)).sample.square().mean()
            found = torch.autograd.grad(loss, adapters, materialize_grads=True) if loss.requires_grad else ()
            return list(zip(adapters, found, strict=False))

        attempt(fault, lambda: gradients(self.pipe))
        torch.set_grad_enabled(True)  # An interrupt may land inside torch's own `no_grad`.
        for (ours, actual), (theirs, expected) in zip(gradients(self.pipe), gradients(self.twin), strict=True):
            assert (actual - expected).norm() <= 10 * TOLERANCE * expected.norm() + 1e-7
            for adapter in (ours, theirs):
                adapter.detach().sub_(expected.sign(), alpha=0.01)

    # Step caches, devices and offloading

    @step(lambda self: self.offload != "sequential")
    def switch_step_cache(self):
        for model in (self.pipe.transformer, self.twin.transformer):
            if model.is_cache_enabled:
                model.disable_cache()
            else:  # It skips every step but the first, so a cache that is lost shows.
                model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100))

    @step(lambda self: self.offload is None)
    def move(self, fault):
        attempt(fault, lambda: self.pipe.to("cpu"))
        self.pipe.to(self.device, torch.float32)

    @step(
        lambda self: self.is_quantized and not self.is_fused and not self.pipe.transformer.is_cache_enabled,
        kind=["model", "sequential", None],
    )
    def switch_offload(self, kind):
        self.pipe.remove_all_hooks()
        self.pipe.to("cpu" if kind else self.device)
        if kind:
            getattr(self.pipe, f"enable_{kind}_cpu_offload")(device=self.device)
        self.offload = kind

    # Files, saving and export

    @property
    def is_plainly_quantized(self):
        return self.is_quantized and not (self.adapters or self.offload or self.twin.transformer.is_cache_enabled)

    @step(lambda self: self.is_plainly_quantized, weight=3, choice=FILES)
    def take_a_component_from_a_file(self, choice, fault):
        """The file is a fine-tune, so a load that takes the base's weights shows."""
        name, suffix, settings = choice
        tuned, file = getattr(self.twin, name), self.folder / f"{next(self.names)}.{suffix}"
        for weight in (each for each in tuned.parameters() if each.ndim > 1):
            weight.data = weight.data.roll(1, 0)
        if suffix == "gguf":
            export_gguf(tuned, file, quant_type="Q8_0")
        else:
            safetensors.torch.save_model(tuned, file)
        self.spec = {name: settings | {"weights": str(file)}}
        others = {each: part for each, part in self.pipe.components.items() if each != name}
        load = functools.partial(self.load, quantization_config=pipeline_config(self.spec), **others)
        if fault:
            attempt(fault, load)
        self.pipe = load().to(self.device)
        self.follow_rounding()

    @step(lambda self: self.is_plainly_quantized, weight=3, settings=["auto", "its own", "unfused", "8-bit products"])
    def reload_with_settings(self, settings):
        """They say how a saved folder runs, and never what it holds."""
        self.pipe.save_pretrained(folder := self.folder / "for settings")
        method = report(self.pipe).components["transformer"].method.removeprefix("omni_")
        product = {"compute": "int8"} if method == "gguf" else {"activation_scheme": "dynamic"}
        spec = {
            "auto": "auto",
            "its own": self.spec,
            "unfused": {"transformer": {"method": method, "fused": False}},
            "8-bit products": {"transformer": {"method": method, **product}},
        }[settings]
        loaded = self.load(folder, quantization_config=pipeline_config(spec)).to(self.device)
        if settings == "8-bit products":  # The twin cannot follow these.
            assert 0 < relative_error(picture(loaded), picture(self.pipe)) < 0.05
            return
        if settings == "unfused":
            assert not any(block.fused for block in report(loaded).components["transformer"].blocks)
        self.pipe = loaded

    @step(
        lambda self: self.is_quantized and not self.twin.transformer.is_cache_enabled, weight=2, goes_on_with_it=EITHER
    )
    def save_and_reload(self, fault, goes_on_with_it):
        """The folder holds this pipeline, or still the one before. Only adapters that are attached may be refused."""
        folder, now = self.folder / "saved", picture(self.twin)
        try:
            is_saved = attempt(fault, lambda: self.pipe.save_pretrained(folder))
        except ValueError:
            assert self.adapters or self.offload == "sequential"
            is_saved = False
        if not (folder / "model_index.json").exists():
            assert not is_saved and self.saved_picture is None
            return
        loaded = self.load(folder).to(self.device)
        found = picture(loaded)
        possible = [now] if is_saved or self.saved_picture is None else [now, self.saved_picture]
        assert min(relative_error(found, each) for each in possible) < TOLERANCE
        self.saved_picture = found
        if is_saved and goes_on_with_it and not self.adapters:
            self.pipe, self.offload = loaded, None

    @step()
    def export(self, fault):
        file, options = self.folder / "model.gguf", {"quant_type": "Q8_0", "overwrite": True}
        before = file.read_bytes() if file.exists() else None
        try:
            is_written = attempt(fault, lambda: export_gguf(self.pipe.transformer, file, **options))
        except ValueError:
            assert self.is_quantized or self.adapters or self.offload == "sequential"
            is_written = False
        if not is_written and (file.read_bytes() if file.exists() else None) == before:
            return
        model = diffusers.FluxTransformer2DModel.from_pretrained(
            self.root / "dense/transformer", quantization_config=GGUFConfig(file)
        )
        for name, layer in packed_layers(model).items():
            expected = self.twin.transformer.get_submodule(name).weight
            assert relative_error(layer.dense_weight(), expected.cpu()) < 0.02, name
