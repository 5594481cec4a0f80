"""No number changes without a version increment. See tests/golden/cases.py."""

import pytest

from rcl_core.file_io import read_json
from tests.golden.cases import VALUES_FILE, list_cases

CASES = list_cases()


@pytest.mark.parametrize("name", CASES)
def test_values_match_the_recorded_version(name):
    expected = read_json(VALUES_FILE).get(name, {})
    assert expected.get("version") == CASES[name].version, "Run `python -m tests.golden.cases` to record this version."
    advice = "If this change is intended, increment the version in rcl_core/versions.py or in the MethodSpec."
    assert CASES[name].compute() == pytest.approx(expected["values"], rel=2e-4), advice
