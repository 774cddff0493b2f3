import pytest

from tests.support import simulated_gpu


@pytest.fixture(autouse=True)
def card(fast_paths):
    with simulated_gpu() as card:
        yield card
