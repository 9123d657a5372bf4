"""Fixtures that open a report in Chromium, and that build records with detection counts."""

import json
import shlex

import numpy as np
import pytest
import typer

from slimcore.deployment_counts import BIN_COUNT, OBJECT_SIZES, CountTables, pack_counts
from slimcore.errors import LimitError
from slimcore.results import AccuracyMetrics
from slimsweep.cli import app
from tracking.reports.html_report import write_report

DESKTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


@pytest.fixture
def page_errors():
    """The page's errors and network requests. Any that remains fails the test at teardown."""
    errors = []
    yield errors
    assert errors == []


@pytest.fixture
def open_report(browser, sweep_directory, record_factory, page_errors):
    """A function that stores a sweep and opens its report. The first call selects the device."""
    pages = []

    def record_console_error(message):
        if message.type == "error":
            page_errors.append(message.text)

    def record_network_request(request):
        if not request.url.startswith("file:"):
            page_errors.append(request.url)

    def write_and_open(trials, live=False, is_phone=False, **sweep_fields):
        if not pages:
            pages.append(browser.new_page(**(PHONE if is_phone else DESKTOP)))
            # The other test process can run a Ray cluster on the same cores.
            pages[0].set_default_timeout(180_000)
            pages[0].on("pageerror", lambda error: page_errors.append(error.stack))
            pages[0].on("console", record_console_error)
            pages[0].on("request", record_network_request)
        sweep = record_factory.create_sweep(**sweep_fields)
        sweep_directory.write_sweep(sweep)
        pages[0].goto(write_report(sweep_directory, sweep, trials, live=live).as_uri())
        return pages[0]

    yield write_and_open
    for page in pages:
        page.close()


@pytest.fixture
def run_pick(sweep_directory, capsys):
    """A function that runs `slimsweep pick`, and returns the trial ID, or None if none qualifies."""
    command = typer.main.get_command(app)

    def run_command(flags):
        try:
            command.main(["pick", sweep_directory.root.path, "--json", *flags], standalone_mode=False)
        except LimitError:
            return None
        return json.loads(capsys.readouterr().out)["trial"]

    return run_command


@pytest.fixture(scope="session")
def parse_release_command():
    """A function that parses a page's command as the CLI does, and returns the parameters that it sets."""
    command = typer.main.get_command(app).commands["release"]

    def parse_command(page):
        program, name, *arguments = shlex.split(page.inner_text("#command"))
        assert (program, name) == ("slimsweep", "release")
        parameters = command.make_context(name, arguments).params
        return {key: value for key, value in parameters.items() if value or isinstance(value, float)}

    return parse_command


def _create_accuracy(score, recalls, object_counts, seed=0, max_conf=1.0):
    """Return an evaluation whose detections have random confidences from 0.01 to `max_conf`.

    `recalls` has each class's recall at the lowest threshold, by name. Class `i` has objects of size `i % 4`.
    """
    generator = np.random.default_rng(seed)
    weights = np.zeros(BIN_COUNT)
    weights[1 : round(max_conf * BIN_COUNT)] = np.arange(1, round(max_conf * BIN_COUNT))
    true_counts = np.round(np.multiply(list(recalls.values()), object_counts)).astype(int)
    true_positives = generator.multinomial(true_counts, weights / weights.sum()).T
    false_weights = np.append(0, 0.9 ** np.arange(1, BIN_COUNT))
    false_positives = generator.multinomial(object_counts, false_weights / false_weights.sum()).T
    size_by_class = np.eye(len(OBJECT_SIZES), dtype=int)[np.arange(len(recalls)) % len(OBJECT_SIZES)]
    bins = CountTables(true_positives, false_positives, true_positives @ size_by_class)
    return AccuracyMetrics(
        map50=0.9,
        map50_95=score,
        per_class=tuple((name, score * recall) for name, recall in recalls.items()),
        deployment_counts=pack_counts(
            list(recalls), list(object_counts), (object_counts @ size_by_class).tolist(), bins
        ),
    )


@pytest.fixture(scope="session")
def create_accuracy():
    return _create_accuracy


@pytest.fixture(scope="session")
def create_counted_trial(record_factory):
    """A function like `record_factory.create_trial`, whose val results have detection counts."""

    def create_trial(name, score, ms, recalls, object_counts=None, seed=0, max_conf=1.0, **overrides):
        trial = record_factory.create_trial(name, score, ms, **overrides)
        val = _create_accuracy(score, recalls, object_counts or [200] * len(recalls), seed, max_conf)
        val = val.model_copy(update={"folds": trial.measures.val.folds})
        return trial.model_copy(update={"measures": trial.measures.model_copy(update={"val": val})})

    return create_trial
