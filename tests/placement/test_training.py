"""A training script as diffusers' own are written, on a transformer that is streamed."""

import os
import subprocess
import sys

import accelerate
import diffusers
import pytest
import torch
from accelerate.state import AcceleratorState
from peft.utils import get_peft_model_state_dict

from diffusers_omni_quant import fit, report
from diffusers_omni_quant.placement import streamed_bytes
from tests.compatibility.subjects import draw
from tests.support import simulated_gpu

from .support import adapted, load, tight

pytestmark = pytest.mark.filterwarnings("ignore:vae does not fit")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def limits():
    return {0: tight(load())[0] * 5 // 4}


def loss_on(model, seed, device):
    shapes = {"hidden_states": (1, 8, 32), "encoder_hidden_states": (1, 4, 96), "timestep": (1,)}
    shapes |= {"img_ids": (8, 4), "txt_ids": (4, 4)}
    generator = torch.Generator().manual_seed(seed)
    batch = {name: torch.rand(shape, generator=generator).to(device) for name, shape in shapes.items()}
    return (model(**batch)[0] - batch["hidden_states"]).square().mean()


def adapter_of(model):
    return [each.detach().cpu() for each in model.parameters() if each.requires_grad]


class Script:
    def __init__(self, pipeline, **options):
        self.pipeline, self.accelerator = pipeline, accelerate.Accelerator(**options)
        model = adapted(pipeline.transformer)
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)

    def train(self, seeds):
        for seed in seeds:
            with self.accelerator.accumulate(self.model):
                self.loss = loss_on(self.model, seed, self.accelerator.device)
                self.accelerator.backward(self.loss)
                if self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return adapter_of(self.model)


def test_accumulating_validating_resuming_and_saving(card, device, tmp_path):
    options = {"gradient_accumulation_steps": 2, "mixed_precision": "bf16"}
    resident = Script(load().to(device), **options)
    script = Script(load(device_map="auto", max_memory=limits()), **options)
    pictures = []
    for each in (resident, script):
        each.train(range(2))
        each.accelerator.save_state(tmp_path)
        each.train([2])
        pictures.append(draw(each.pipeline))  # Between two passes of one step.
    assert torch.equal(*pictures) and all(card.holds(each) for each in script.model.parameters() if each.requires_grad)
    expected = resident.train([3])
    assert all(map(torch.equal, script.train([3]), expected)) and streamed_bytes(script.model)

    resumed = Script(fit(load(), limits()), **options)
    resumed.accelerator.load_state(tmp_path)
    assert all(map(torch.equal, resumed.train([2, 3]), expected)) and streamed_bytes(resumed.model)

    diffusers.Flux2Pipeline.save_lora_weights(tmp_path, get_peft_model_state_dict(resumed.model))
    (fresh := load().to(device)).load_lora_weights(tmp_path, weight_name="pytorch_lora_weights.safetensors")
    found = [each.cpu() for name, each in fresh.transformer.named_parameters() if "lora" in name]
    assert len(found) == len(expected) and all(map(torch.equal, found, expected))


@pytest.mark.parametrize("place", [fit, lambda pipeline, limits: pipeline.to(pipeline.transformer.device)])
def test_a_pipeline_that_is_made_for_validation_leaves_the_transformer_streamed(device, place):
    resident, pipeline = Script(load().to(device)), load()
    fit(pipeline.transformer, limits())
    for each in (resident, script := Script(pipeline)):
        each.train([0])
    validation = place(diffusers.Flux2Pipeline(**load().components | {"transformer": script.model}), limits())
    assert torch.equal(draw(validation), draw(resident.pipeline))
    del validation
    assert all(map(torch.equal, script.train([1]), resident.train([1]))) and streamed_bytes(script.model)


def test_an_adapter_and_its_optimizer_count_against_the_limit(card, device):
    model = adapted(load(None).transformer, rank=32)
    limit, size = report(model).to_dict()["bytes"], sum(each.nbytes for each in adapter_of(model))
    optimizer, found = None, []
    for _ in range(2):
        with torch.no_grad():
            loss_on(fit(model, {0: limit}), 0, device)
        found.append(card.allocated())
        optimizer = optimizer or torch.optim.AdamW(model.parameters())
    assert all(card.holds(each) for each in model.parameters() if each.requires_grad)
    assert found[1] + 3 * size <= limit and found[1] < found[0]


def test_an_optimizer_that_is_older_than_the_placement_resumes(card, device):
    model = adapted(load().transformer)
    optimizer = torch.optim.AdamW(model.parameters())
    fit(model, limits())
    optimizer.load_state_dict(optimizer.state_dict())
    assert all(card.holds(each) for each in model.parameters() if each.requires_grad)


@pytest.mark.slow
def test_two_processes_take_the_steps_of_one_that_accumulates(device, tmp_path):
    """Their weights are read-only in a file, which a broadcast from the first process would write to."""
    load("Q8_0").save_pretrained(tmp_path)
    shared = os.environ | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    command = [sys.executable, "-m", __name__, tmp_path]
    processes = [subprocess.Popen(command, env=shared | {"RANK": str(rank)}) for rank in range(2)]
    try:
        assert [each.wait(300) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    expected = Script(load("Q8_0").to(device), gradient_accumulation_steps=2).train(range(4))
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    assert all(map(torch.equal, *results))
    torch.testing.assert_close(results[0], expected, rtol=0, atol=1e-3)


def one_of_two(folder, rank):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    pipeline = load(None, folder, device_map="auto", max_memory=limits() | {"cpu": 1_500_000}, offload_folder=folder)
    script = Script(pipeline, cpu=not torch.cuda.is_available())
    assert isinstance(script.model, torch.nn.parallel.DistributedDataParallel)
    script.train([rank])
    if rank == 0:
        draw(pipeline)
    torch.save(script.train([2 + rank]), f"{folder}/{rank}.pt")
    assert streamed_bytes(pipeline.transformer)


if __name__ == "__main__":
    with simulated_gpu():
        one_of_two(sys.argv[1], int(os.environ["RANK"]))
