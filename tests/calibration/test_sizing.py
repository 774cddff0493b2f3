import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diffusers_omni_quant.calibration.sizing import cheapest_choice


def items(largest):
    option = st.tuples(st.integers(1, largest), st.floats(0, 10))
    return st.lists(st.lists(option, min_size=1, max_size=4), min_size=1, max_size=5)


def choose(options, spare):
    """The size and cost of the choice, and the room that it had."""
    sizes, costs = ([[option[field] for option in item] for item in options] for field in range(2))
    room = sum(map(min, sizes)) + spare
    chosen = [item[index] for item, index in zip(options, cheapest_choice(sizes, costs, room), strict=True)]
    return *map(sum, zip(*chosen, strict=True)), room


def least_cost(options, room):
    totals = (tuple(map(sum, zip(*choice, strict=True))) for choice in itertools.product(*options))
    return min(cost for size, cost in totals if size <= room)


@given(items(100), st.integers(0, 300))
def test_the_choice_is_the_best_of_all(options, spare):
    size, cost, room = choose(options, spare)
    assert size <= room and cost == pytest.approx(least_cost(options, room))


@given(items(10**10), st.integers(0, 10**10))
def test_with_gigabytes_it_fits_and_wastes_under_a_thousandth(options, spare):
    size, cost, room = choose(options, spare)
    assert size <= room and cost <= least_cost(options, room - spare // 1000) + 1e-6
