import itertools
import subprocess
import sys

import pytest
import torch

from tests.support.models import run

from .subjects import BACKENDS

pytestmark = pytest.mark.slow

CASES = [f"{name}-{backend}" for name, backend in itertools.product(("flux2", "mistral3"), ("fp8", "int8", "gguf"))]


@pytest.fixture(scope="module")
def outputs(loud_checkpoint, tmp_path_factory, pytestconfig):
    """Each case's output here, and at each stage of one new process. All on the CPU, with no fast paths."""
    root, here = tmp_path_factory.mktemp("saved"), {}
    for case in CASES:
        name, backend = case.split("-")
        model_class, folder = loud_checkpoint(name)
        model = model_class.from_pretrained(folder, dtype=torch.float32, quantization_config=BACKENDS[backend]()).cpu()
        model.save_pretrained(root / case, max_shard_size="1MB")
        here[case] = run(model, name)
    command = [sys.executable, "-m", "tests.compatibility.new_process", root, str(torch.get_num_threads())]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
    return {"here": here, **torch.load(root / "results.pt")}


@pytest.mark.parametrize("case", CASES)
def test_without_the_package_the_load_fails(outputs, case):
    assert isinstance(outputs["not imported"][case], str)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("stage", ["imported", "imported again"])
def test_with_the_package_the_output_is_identical(outputs, case, stage):
    torch.testing.assert_close(outputs[stage][case], outputs["here"][case], rtol=0, atol=0)
