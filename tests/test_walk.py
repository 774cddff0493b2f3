"""Sequences of public calls, with faults among them, beside a dense twin."""

import pytest

from tests.support.walk import Walk, run_walk


@pytest.mark.filterwarnings("ignore")
def test_a_pipeline_keeps_up_with_its_dense_twin(fast_paths, tmp_path):
    run_walk(Walk, tmp_path, examples=5, steps=20)
