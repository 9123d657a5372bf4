"""The flags that are generated from settings."""

import pytest
import typer

from slimcore.config.stage_settings import TrainSettings
from slimsweep.cli.flags import add_settings_flags


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], {}), (["--cuda-graph"], {"cuda_graph": True}), (["--no-cuda-graph"], {"cuda_graph": False})],
)
def test_setting_that_is_on_by_default_has_both_flags(arguments, expected):
    app, calls = typer.Typer(), []

    @app.command()
    @add_settings_flags(TrainSettings)
    def train(**settings):
        calls.append(settings)

    app(arguments, standalone_mode=False)
    assert calls == [expected]
