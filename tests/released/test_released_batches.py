"""A seed gives the batches that it gave when they were recorded, bit for bit."""

import json

import pytest

from fixtures.seeded_batches import RECORD, SETUPS, checksums

QUICK = ["goal set, rare, unfinished"]


@pytest.mark.filterwarnings("ignore:Segments have no final_obs")
@pytest.mark.parametrize(
    "setup", [pytest.param(s, marks=[pytest.mark.slow] * (s not in QUICK)) for s in SETUPS]
)
def test_every_form_is_as_it_was_recorded(setup):
    assert checksums(setup) == json.loads(RECORD.read_text())[setup]
