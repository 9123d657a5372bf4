import pytest

from slimcore.errors import SlimError
from slimcore.latency.target import Target
from sweeps.config.schema import SweepSettings, read_settings

INPUTS = {"model": "best.pt", "data": "data.yaml"}


@pytest.mark.parametrize(
    ("profile", "mode", "levels"),
    [
        ("none", "combined", "stage"),
        ("rknn", "combined", "keep"),
        ("Hailo", "combined", "keep"),
        ("coral", "combined", "keep"),
        ("imx500", "channels", "keep"),
    ],
)
def test_profile_of_any_target_changes_the_default_search(profile, mode, levels):
    settings = read_settings(None, INPUTS | {"targets": {"pc": {}, "board": {"profile": profile}}})
    dimensions = settings.get_search_dimensions()
    assert (dimensions["mode"], dimensions["levels"]) == (mode, levels)
    assert SweepSettings.parse(settings.to_config_dict()).get_search_dimensions() == dimensions


@pytest.mark.parametrize(
    ("profile", "section", "conflict"),
    [
        ("rknn", "search:\n  levels: [keep, heads]", "levels: heads"),
        ("hailo", "prune:\n  levels: stage", "levels: stage"),
        ("imx500", "search:\n  mode: [no_shortcuts, combined]", "mode: combined"),
    ],
)
def test_setting_that_contradicts_a_profile_is_reported_with_its_line(tmp_path, profile, section, conflict):
    (tmp_path / "sweep.yaml").write_text(f"targets:\n  board: {{profile: {profile}}}\n{section}\n")
    with pytest.raises(SlimError, match=rf"sweep\.yaml\D+4.*`{conflict}` contradicts `profile: {profile}`"):
        read_settings(tmp_path / "sweep.yaml", INPUTS)


def test_profile_does_not_invalidate_a_targets_measurements():
    assert Target(profile="rknn").get_runtime_settings() == Target().get_runtime_settings()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, None),
        ({"prune.activation": "ReLU"}, "relu"),
        ({"search.activation": ["keep", "relu"]}, ["keep", "relu"]),
    ],
)
def test_trials_record_activation_unless_it_is_the_default(overrides, expected):
    settings = read_settings(None, INPUTS | overrides)
    assert settings.get_search_dimensions().get("activation") == expected
    assert (
        SweepSettings.parse(settings.to_config_dict()).get_search_dimensions().get("activation") == expected
    )
