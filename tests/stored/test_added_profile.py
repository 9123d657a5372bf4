"""`latency --profile` on the half-finished sweep of `test_resume.py`."""

import pytest

import slimsweep
from slimcore.latency.target import Target
from sweeps.config.profile_search import restrict_search
from sweeps.config.schema import read_settings
from tests.stored.test_resume import read_trials, stored_sweep  # noqa: F401

pytestmark = pytest.mark.slow


def test_stored_settings_are_valid_after_a_profile_is_added():
    expected_settings = [trial.settings for trial in read_trials().values()]
    slimsweep.retime("sweep", target="host CPU", profile="imx500")
    search = read_settings("sweep/sweep.yaml", {}).get_search_dimensions()
    assert (search["levels"], search["mode"]) == ("keep", "channels")
    assert [trial.settings for trial in read_trials().values()] == expected_settings


def test_allowed_choices_and_other_dimensions_are_preserved():
    search = {"mode": ["combined", "no_shortcuts"], "levels": "keep", "align": [8, 16]}
    assert restrict_search(search, [Target()]) == search
    assert restrict_search(search, [Target(profile="imx500")]) == search | {"mode": ["no_shortcuts"]}
