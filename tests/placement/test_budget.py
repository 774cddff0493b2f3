import itertools
from dataclasses import dataclass

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from diffusers_omni_quant.placement.budget import Home, assign_homes, host_bytes, leaders, least_room, plan_turn
from diffusers_omni_quant.placement.footprint import Footprint
from diffusers_omni_quant.placement.parts import REST
from diffusers_omni_quant.placement.roles import Role

SIZES, ROOMS = st.integers(1, 100), st.integers(0, 3000)


@dataclass(eq=False)
class Part:
    """All that the arithmetic reads of one."""

    path: str
    size: int
    is_block: bool = False
    in_file: int = 0


@st.composite
def pipelines(draw):
    footprints = {}
    for name, role in enumerate(draw(st.lists(st.sampled_from(Role), min_size=1, max_size=4))):
        sizes = draw(st.lists(SIZES, min_size=1, max_size=1 if role is Role.VAE else 12))
        parts = [
            Part(str(i) if i else REST, size, i > 0 and draw(st.booleans()), draw(st.integers(0, size)))
            for i, size in enumerate(sizes)
        ]
        footprints[str(name)] = Footprint(role, tuple(parts), draw(SIZES))
    return footprints


def streamed(footprints, turn):
    return [part for name in turn.members for part in footprints[name].parts if part not in turn.resident]


@settings(max_examples=200)
@given(pipelines(), ROOMS)
def test_no_turn_exceeds_its_room_and_each_can_run(footprints, spare):
    for name in leaders(footprints):
        room = least_room(footprints, name) + spare // 4
        turn = plan_turn(footprints, name, room)
        assert turn.size <= room
        assert all(part.path != REST and part.size <= turn.ring for part in streamed(footprints, turn))


@settings(max_examples=200)
@given(pipelines(), ROOMS, st.integers(1, 200))
def test_more_memory_never_streams_more(footprints, room, more):
    for name in leaders(footprints):
        small, large = (
            set(streamed(footprints, plan_turn(footprints, name, each))) for each in (room // 4, room // 4 + more)
        )
        assert large <= small


@settings(max_examples=200)
@given(pipelines(), ROOMS, ROOMS, st.booleans())
def test_homes_keep_to_both_limits_or_are_refused(footprints, gpu, host, has_folder):
    assume(all(least_room(footprints, name) <= gpu // 3 for name in leaders(footprints)))
    parts = [part for footprint in footprints.values() for part in footprint.parts]
    try:
        homes = assign_homes(footprints, gpu // 3, host // 8, has_folder)
    except ValueError as error:
        assert "offload_folder" in str(error) and not has_folder
        assert sum(part.size - part.in_file for part in parts) > host // 8
        return
    assert homes.keys() == set(parts) and host_bytes(homes) <= host // 8
    assert sum(part.size for part in parts if homes[part] is Home.GPU) <= gpu // 3
    assert has_folder or Home.FOLDER not in homes.values()


def blocks(name, role, count):
    return Footprint(role, (Part(REST, 1), *(Part(str(i), 10, True) for i in range(count))), 0)


def test_streamed_blocks_lie_apart():
    footprints = {"a": blocks("a", Role.DENOISER, 40)}
    indices = [int(part.path) for part in streamed(footprints, plan_turn(footprints, "a", 321))]
    assert len(indices) == 10 and all(b - a > 1 for a, b in itertools.pairwise(indices))


def test_each_of_two_denoisers_gets_the_whole_budget_and_an_encoder_evicts_neither():
    footprints = {name: blocks(name, Role.DENOISER, 10) for name in "ab"} | {"c": blocks("c", Role.ENCODER, 10)}
    assert all(not streamed(footprints, plan_turn(footprints, name, 101)) for name in "ab")
    assert plan_turn(footprints, "c", 122).resident.issuperset(footprints["a"].parts)


def test_a_gpu_too_small_for_one_block_is_named():
    with pytest.raises(ValueError, match="a needs at least 11 B of GPU memory"):
        assign_homes({"a": blocks("a", Role.DENOISER, 4)}, 10, 1000, False)
