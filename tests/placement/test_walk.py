"""The walk beside a dense twin, with limits, a second pipeline and shared models among its steps."""

import contextlib
import gc

import diffusers
import pytest
import torch
from hypothesis.stateful import invariant

from diffusers_omni_quant import fit, report
from diffusers_omni_quant.hosts.models import models_of
from diffusers_omni_quant.placement import is_placed
from tests.support.models import inputs, relative_error
from tests.support.pipelines import picture
from tests.support.walk import EITHER, TOLERANCE, Walk, attempt, run_walk, step

from .support import hard_cap, tight

pytestmark = pytest.mark.slow

SHARED = [(), ("text_encoder_2", "vae"), ("text_encoder", "text_encoder_2", "vae"), ("transformer",)]


class PlacedWalk(Walk):
    card = None
    second = None
    """Another pipeline, its twin, and the pipeline that it was made beside."""

    def limits(self, room, host=None):
        """Dense weights with adapters are the largest that the walk comes to, so these always hold."""
        gpu = {} if room is None else {0: int(self.least * room)}
        return gpu | ({} if host is None else {"cpu": host})

    def follow_rounding(self):
        """The walk calls this once it has loaded, which is when the pipeline is first placed."""
        super().follow_rounding()
        if not hasattr(self, "least"):
            gc.collect()
            self.least = tight(self.twin)[0] * 5 // 4
            self.card.free = self.dice.choice([3 * self.least, 2**34])
            fit(self.pipe, self.limits(self.dice.choice([1, 2, None])))

    def teardown(self):
        super().teardown()
        self.pipe = self.twin = self.second = None

    @contextlib.contextmanager
    def weights_checked(self, pipeline):
        """A simulated GPU would compute from weights in CPU memory just as well."""

        def check(block, arguments):
            assert all(map(self.card.holds, block.parameters())), "a block runs with weights off the GPU"

        blocks = {
            pipeline.transformer: [*pipeline.transformer.transformer_blocks],
            pipeline.text_encoder_2: [*pipeline.text_encoder_2.encoder.block],
            pipeline.vae: [pipeline.vae.decoder],
        }
        with contextlib.ExitStack() as stack:
            for block in (block for model in filter(is_placed, blocks) for block in blocks[model]):
                stack.enter_context(block.register_forward_pre_hook(check))
            yield

    @invariant()
    def draws_the_twins_picture(self):
        with self.weights_checked(self.pipe):
            super().draws_the_twins_picture()

    @step(weight=6, room=[1, 1.5, 2, None], host=[None, 0])
    def fit(self, room, host, fault):
        fault, self.offload = None if self.offload else fault, None
        if attempt(fault, lambda: fit(self.pipe, self.limits(room, host), self.folder)):
            assert all(map(is_placed, models_of(self.pipe).values()))

    @step(lambda self: self.offload is None, name=["transformer", "text_encoder_2", "vae"], room=[1, None])
    def fit_one_model(self, name, room):
        fit(getattr(self.pipe, name), self.limits(room))

    @step(lambda self: self.offload is None and not self.twin.transformer.is_cache_enabled, weight=4)
    def differentiate(self, fault):
        def gradients(model):
            for name, parameter in model.named_parameters():
                parameter.requires_grad &= "lora" in name
            call = inputs("flux1", self.device, batch=1, side=2)
            sources = [call["hidden_states"].requires_grad_(), *filter(lambda p: p.requires_grad, model.parameters())]
            found = torch.autograd.grad(model(**call)[0].square().sum(), sources, materialize_grads=True)
            return torch.cat([each.flatten() for each in found])

        if fault:
            attempt(fault, lambda: gradients(self.pipe.transformer))
        with self.weights_checked(self.pipe):
            assert relative_error(gradients(self.pipe.transformer), gradients(self.twin.transformer)) < TOLERANCE

    @step()
    def be_refused(self):
        before = report(self.pipe).to_dict()
        with pytest.raises(ValueError, match="needs at least"):
            fit(self.pipe, {0: 1})
        assert report(self.pipe).to_dict() == before

    @step(lambda self: self.offload is None, name=["text_encoder", "text_encoder_2", "vae"])
    def move_one_model(self, name):
        placed = {each for each, model in models_of(self.pipe).items() if is_placed(model)}
        getattr(self.pipe, name).to("cpu").to(self.device)
        left = {each for each, model in models_of(self.pipe).items() if is_placed(model)}
        assert left - {"vae"} == placed - {name, "vae"}

    @step(lambda self: self.offload is None, weight=3, shared=SHARED, room=[1, 2, None], at_load=EITHER)
    def add_a_pipeline(self, shared, room, at_load):
        self.second, limits = None, self.limits(room)
        gc.collect()
        parts, twins = ({name: getattr(each, name) for name in shared} for each in (self.pipe, self.twin))
        if at_load:
            second = self.load(**parts, device_map="auto", max_memory=limits)
        else:
            second = fit(diffusers.FluxPipeline(**self.load().components | parts), limits)
        self.second = second, diffusers.FluxPipeline(**self.load().to(self.device).components | twins), self.pipe
        self.draw_with_the_second(None)

    @step(lambda self: self.second and self.second[2] is self.pipe and self.offload is None, weight=6)
    def draw_with_the_second(self, fault):
        second, twin, _ = self.second
        if fault and not attempt(fault, lambda: picture(second)):
            second.maybe_free_model_hooks()
        with self.weights_checked(second):
            assert relative_error(picture(second), picture(twin)) < TOLERANCE

    @step(lambda self: self.is_quantized and not self.adapters and self.offload is None, weight=3)
    def stream_from_a_saved_folder(self):
        """Later saves go over the files that it reads."""
        if not self.twin.transformer.is_cache_enabled:
            self.pipe.save_pretrained(folder := self.folder / "saved")
            self.saved_picture, host = picture(self.twin), report(self.pipe).to_dict()["bytes"] // 3
            self.pipe = self.load(
                folder, device_map="auto", max_memory=self.limits(1, host), offload_folder=self.folder
            )


@pytest.mark.filterwarnings("ignore")
def test_placed_pipelines_keep_up_with_their_dense_twins(card, tmp_path):
    with hard_cap(2**29):
        run_walk(type("PlacedWalk", (PlacedWalk,), {"card": card}), tmp_path, examples=3, steps=15)
