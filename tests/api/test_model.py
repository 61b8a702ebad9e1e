"""Random runs of the buffer beside the plain model: episodes, counts and single transitions."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_run import WARNINGS, Run, programs, run_beside_model, runs, uneven_programs, uneven_runs

pytestmark = pytest.mark.filterwarnings(*WARNINGS)


@settings(max_examples=60)
@given(runs(Run), st.booleans(), programs)
def test_buffer_agrees_with_model(run, on_disk, operations):
    run_beside_model(run, on_disk, operations)


@pytest.mark.parametrize("examples", [15, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.timeout(1800)
def test_uneven_lanes_agree_with_model(examples):
    @settings(max_examples=examples)
    @given(uneven_runs(Run), st.booleans(), uneven_programs)
    def check(run, on_disk, operations):
        run_beside_model(run, on_disk, operations)

    check()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@settings(max_examples=2000)
@given(runs(Run), st.booleans(), programs)
def test_buffer_agrees_with_model_at_length(run, on_disk, operations):
    run_beside_model(run, on_disk, operations)
