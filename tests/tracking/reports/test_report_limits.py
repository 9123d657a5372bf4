"""The report's limit controls, its pick and its release command."""

import random
import shlex
import shutil

import pytest

from slimcore.errors import LimitError
from slimcore.results import ConvertedEvaluation
from sweeps.release.limit_checks import LimitChecker
from sweeps.release.options import ReleaseOptions
from sweeps.release.plan import select_trial
from tracking.limits import Limits

CLASS_NAMES = ("ship", "a=b 'c'", "__proto__", "-x", "buoy")
OBJECT_COUNTS = [400, 150, 12, 60, 300]
SECOND_TARGET = "pi=4 <b>"
CASE_COUNT = 30
SET_CONTROLS_SCRIPT = """({ target, values, prefer }) => {
    const dispatch = (node, type) => node.dispatchEvent(new Event(type));
    $("#reset").click();
    $("#target").value = target;
    dispatch($("#target"), "change");
    for (const [label, text, className] of values) {
        if (className && [...$("#recall-class").options].some((option) => option.text === className)) {
            $("#recall-class").value = className;
            $("#add-recall").click();
        }
        const labels = [...document.querySelectorAll(".limit label")];
        const input = labels.find((node) => node.textContent === label).control;
        input.value = text;
        dispatch(input, "input");
    }
    if (prefer) $(`#prefer-${prefer}`).click();
    return $("#release").hidden ? null : $("#trials .picked td").textContent;
}"""


@pytest.fixture
def create_random_trials(record_factory, create_counted_trial, create_accuracy):
    """A function that creates trials on two targets, of which the second runs INT8."""

    def create_trial(generator, name, ms):
        def draw_recalls():
            factors = [1] if name == "base" else [1] * 20 + [0.95, 0.9, 0.66, 0.4, 0]
            return {class_name: 0.9 * generator.choice(factors) for class_name in CLASS_NAMES}

        score = 0.8 if name == "base" else round(0.808 - (1 + generator.random() / 4) * 0.07 / ms, 3)
        max_conf, seed = generator.choice([1, 1, 1, 0.6]), generator.randrange(1000)
        trial = create_counted_trial(name, score, ms, draw_recalls(), OBJECT_COUNTS, seed, max_conf)
        int8_accuracy = create_accuracy(score - 0.003, draw_recalls(), OBJECT_COUNTS, seed, max_conf)
        test = trial.measures.test.model_copy(update={"folds": (score + ms / 1e4, score - ms / 1e4)})
        if name != "base" and generator.random() < 0.3:
            test = test.model_copy(update={"map50_95": 0.7})
        updates = {
            "test": test,
            "converted": {"onnxruntime:int8": ConvertedEvaluation(val=int8_accuracy, runtime="onnxruntime")},
        }
        if name == "t003":
            updates["val"] = trial.measures.val.model_copy(update={"deployment_counts": None})
        pi_ms = 100 if name == "base" else generator.randrange(10, 90)
        (timing,) = record_factory.create_timings(pi_ms, baseline_ms=100).values()
        if name != "t005":
            trial.timings[SECOND_TARGET] = timing.model_copy(
                update={"p95_ms": pi_ms * generator.choice([1.1, 1.5, 3])}
            )
        return trial.model_copy(update={"measures": trial.measures.model_copy(update=updates)})

    def create_trials(generator):
        trials = [
            create_trial(generator, f"t{index:03}", generator.randrange(2, 18) / 2) for index in range(1, 25)
        ]
        return [create_trial(generator, "base", 10), *trials]

    return create_trials


def draw_limits(generator):
    """Return random values for the page's controls, and the same limits as command-line flags."""
    target, prefer = (
        generator.choice(["host CPU", SECOND_TARGET]),
        generator.choice([None] * 3 + ["speed", "accuracy"]),
    )
    class_name = generator.choice(CLASS_NAMES)
    choices = [
        ("Max drop in mAP50-95", "--max-map-drop", "", [0, 0.005, 0.02, 0.05, 0.5]),
        ("Max latency on host CPU, ms", "--max-latency-ms", "host CPU=", [0.5, 3, 4.5, 10]),
        (f"Max latency on {SECOND_TARGET}, ms", "--max-latency-ms", f"{SECOND_TARGET}=", [30, 60, 100]),
        (f"Max p95 on {SECOND_TARGET}, ms", "--max-latency-p95-ms", f"{SECOND_TARGET}=", [50, 200]),
        ("Max GFLOPs", "--max-gflops", "", [1.5, 3]),
        ("Max parameters", "--max-params", "", [400_000, 800_000]),
        ("Max drop of any class", "--max-class-drop", "", [0.09, 0.2, 0.5, 1]),
        ("Confidence threshold", "--conf", "", [0.01, 0.33, 0.55, 0.8]),
        (f"Min recall of {class_name}", "--min-recall", f"{class_name}=", [0, 0.5, 0.8]),
    ]
    values, flags = [], ["--target", target, *(["--prefer", prefer] if prefer else [])]
    for label, flag, prefix, numbers in generator.sample(choices, generator.randrange(4)):
        number = generator.choice(numbers)
        values.append((label, str(number), class_name if flag == "--min-recall" else None))
        flags += [flag, f"{prefix}{number}"]
    return {"target": target, "values": values, "prefer": prefer}, flags


@pytest.mark.parametrize(
    ("seed", "sweep_limits"),
    [(0, {}), (1, {"max_latency_ms": 7, "min_recall": {"ship": 0.3}, "conf": 0.4})],
)
def test_pick_and_release_command_agree_with_the_cli_for_random_limits(
    open_report, sweep_directory, create_random_trials, run_pick, parse_release_command, seed, sweep_limits
):
    generator = random.Random(seed)
    trials = create_random_trials(generator)
    for trial in trials:
        sweep_directory.write_trial(trial)
    page = open_report(
        trials,
        class_names=CLASS_NAMES,
        targets=("host CPU", SECOND_TARGET),
        settings={"limits": sweep_limits, "targets": {"host CPU": {}, SECOND_TARGET: {"precision": "int8"}}},
    )
    picks = set()
    for _ in range(CASE_COUNT):
        controls, flags = draw_limits(generator)
        pick = page.evaluate(SET_CONTROLS_SCRIPT, controls)
        assert pick == run_pick(flags), flags
        picks.add(pick)
        if pick is None:
            continue
        parameters = parse_release_command(page)
        options, limits = (
            settings_type.parse(
                {name: parameters[name] for name in settings_type.model_fields if name in parameters}
            )
            for settings_type in (ReleaseOptions, Limits)
        )
        selection = select_trial(sweep_directory.read_sweep(), trials, options, limits)
        assert (selection.trial.id, selection.table.target) == (pick, controls["target"]), flags
        (row,) = (row for row in selection.table.rows if row.trial == pick)
        checker = LimitChecker(selection.table, row, selection.limits, "sweep")
        if "will be refused" in page.text_content("#pick-note"):
            with pytest.raises(LimitError, match="test split"):
                checker.check_stored_metrics(include_latency=True, include_accuracy=True)
        else:
            checker.check_stored_metrics(include_latency=True, include_accuracy=True)
    assert None in picks
    assert len(picks) >= 6


def test_release_command_names_the_shown_model_after_a_faster_one_finishes(
    open_report, record_factory, sweep_directory, parse_release_command
):
    trials = record_factory.create_trials()
    page = open_report(trials)
    page.context.grant_permissions(["clipboard-read"])
    page.click("#copy")
    assert page.evaluate("navigator.clipboard.readText()") == page.inner_text("#command")
    assert page.inner_text("#copy") == "Copied"

    parameters = parse_release_command(page)
    selection = select_trial(
        sweep_directory.read_sweep(),
        [*trials, record_factory.create_trial("t005", 0.8, 1)],
        ReleaseOptions(trial=parameters["trial"]),
        Limits(max_map_drop=parameters["max_map_drop"]),
    )
    assert selection.trial.id == "t001"
    assert "allow_base" not in parameters
    page.fill("#map_drop", "0")
    assert page.inner_text("#copy") == "Copy"
    assert {"trial": "base", "allow_base": True}.items() <= parse_release_command(page).items()


def test_release_command_follows_a_moved_directory_but_not_a_copied_page(
    open_report, record_factory, sweep_directory, tmp_path, page_errors, parse_release_command
):
    page = open_report(record_factory.create_trials())
    moved_directory = tmp_path / "it's  moved #1 %41 $HOME 船"
    shutil.move(sweep_directory.local_directory, moved_directory)
    page.goto((moved_directory / "report.html").as_uri())
    page.wait_for_selector("#command:has-text('moved')")
    assert parse_release_command(page)["folder"] == str(moved_directory)

    shutil.copy(moved_directory / "report.html", tmp_path)
    with page.expect_console_message(lambda message: "ERR_FILE_NOT_FOUND" in message.text) as message:
        page.goto((tmp_path / "report.html").as_uri())
    page_errors.remove(message.value.text)
    assert parse_release_command(page)["folder"] == sweep_directory.root.path


def test_latency_limit_within_noise_of_the_pick_has_a_warning(open_report, record_factory):
    page = open_report(record_factory.create_trials())
    for control, close_limit, safe_limit in (
        ("#latency_ms", "5.1", "5.15"),
        ("#latency_p95_ms", "6", "6.18"),
    ):
        page.fill(control, close_limit)
        assert page.inner_text("#pick-summary").startswith("t001")
        assert "may be refused" in page.inner_text("#pick-note")
        assert f"A limit of {safe_limit} allows" in page.inner_text("#pick-note")
        page.fill(control, safe_limit)
        assert page.inner_text("#pick-summary").startswith("t001")
        assert not page.is_visible("#pick-note")


def test_missing_pick_names_the_limits_and_the_closest_trial(open_report, record_factory):
    page = open_report(record_factory.create_trials())
    page.fill("#latency_ms", "1.5")
    assert page.inner_text("#pick-summary") == "No pick"
    assert page.inner_text("#pick-reason") == (
        "No model meets --max-latency-ms 1.5. The closest is t002: it has a latency of 2.00 ms on host CPU."
    )
    page.fill("#latency_ms", "4")
    page.fill("#map_drop", "0.01")
    assert page.inner_text("#pick-reason") == (
        "No model meets --max-map-drop 0.01 and --max-latency-ms 4 together. "
        "The closest is t001: it has a latency of 5.00 ms on host CPU."
    )
    page.fill("#gflops", "fast")
    assert page.inner_text("#pick-reason") == "Max GFLOPs must be a number above 0."
    assert page.get_attribute("#gflops", "aria-invalid") == "true"


def test_displayed_values_as_limits_include_the_model(open_report, create_counted_trial):
    # Rounding to the nearest displayed digit would exclude t001 by each of these values.
    page = open_report(
        [
            create_counted_trial("base", 0.8, 10, {"ship": 1}, [3]),
            create_counted_trial("t001", 0.79166, 2.3442, {"ship": 2 / 3}, [3]),
        ],
        settings={"limits": {"conf": 0.01}},
    )
    page.click("#add-recall")
    for label, column, control in [
        ("mAP50-95, val", 3, "#map_drop"),
        ("Median ms", 2, "#latency_ms"),
        ("p95 ms", 2, "#latency_p95_ms"),
        ("GFLOPs", 2, "#gflops"),
        ("Parameters", 2, "#params"),
        ("Recall", 2, "#recall-0"),
    ]:
        displayed_value = page.locator(f"#comparison tr:has-text('{label}') td").nth(column).inner_text()
        page.fill(control, displayed_value.removeprefix("−"))
        assert page.inner_text("#pick-summary").startswith("t001"), label
    assert shlex.split(page.inner_text("#command"))[6:-2:2] == [
        "0.0084",
        "2.35",
        "2.82",
        "1.18",
        "235000",
        "ship=0.666",
    ]


def test_arrow_keys_step_a_limit_and_sliders_announce_its_value(open_report, record_factory):
    page = open_report(record_factory.create_trials())
    assert page.get_attribute("#map_drop-slider", "aria-valuetext") == "0.01"
    assert page.get_attribute("#latency_ms-slider", "aria-valuetext") == "any"
    for control, text, key, expected in [
        ("#map_drop", "0.022", "ArrowUp", "0.023"),
        ("#map_drop", "0,022", "ArrowDown", "0.021"),
        ("#map_drop", "0", "ArrowDown", "0"),
        ("#latency_ms", "2", "ArrowUp", "2.04"),
        ("#latency_ms", "", "ArrowDown", "10"),
        ("#params", "200,000", "ArrowUp", "204 k"),
    ]:
        page.fill(control, text)
        page.press(control, key)
        assert page.input_value(control) == expected
        assert page.get_attribute(f"{control}-slider", "aria-valuetext") == expected

    for key, expected in (("Home", "2"), ("ArrowRight", "2.04"), ("End", "any")):
        page.press("#latency_ms-slider", key)
        assert page.get_attribute("#latency_ms-slider", "aria-valuetext") == expected


def test_guard_excludes_a_model_that_loses_a_class_until_the_drop_is_accepted(
    open_report, create_counted_trial
):
    name = "<img src=x>"
    page = open_report(
        [
            create_counted_trial("base", 0.8, 10, {"ship": 0.9, name: 0.9}),
            create_counted_trial("t001", 0.8, 5, {"ship": 0.9, name: 0.9}),
            create_counted_trial("t002", 0.8, 2, {"ship": 0.9, name: 0}),
        ]
    )
    assert page.inner_text("#pick-summary").startswith("t001")
    note = page.inner_text("#pick-note")
    assert note.startswith("t002 is excluded by the default guard")
    assert f"to 0.000 for {name} (200 in val)" in note
    assert page.evaluate(
        "() => $('#pareto-chart').data.find(({ name }) => name.startsWith('fails')).customdata"
    ) == ["t002"]
    page.fill("#class_drop", "1")
    assert page.inner_text("#pick-summary").startswith("t002")
    page.select_option("#recall-class", name)
    page.click("#add-recall")
    page.keyboard.type("50%")
    assert shlex.split(page.inner_text("#command"))[3:] == [
        *("--trial", "t001", "--max-map-drop", "0.01", "--max-class-drop", "1"),
        *("--min-recall", f"{name}=0.5", "--out", "release"),
    ]
    assert page.locator("img").count() == 0


def test_reload_keeps_the_limits_and_the_selection_and_reset_restores_the_sweeps(
    open_report, create_counted_trial
):
    trials = [
        create_counted_trial(name, score, ms, {"ship": 0.9})
        for name, score, ms in (("base", 0.8, 10), ("t001", 0.79, 5), ("t002", 0.75, 2))
    ]
    page = open_report(trials, settings={"limits": {"max_gflops": 2}})
    initial_command = page.inner_text("#command")
    page.click("#add-recall")
    for control, text in (
        ("#gflops", ""),
        ("#map_drop-slider", "50"),
        ("#conf", "0.1"),
        ("#recall-0", "0.5"),
    ):
        page.fill(control, text)
    page.click("#prefer-accuracy")
    page.click("#trials th:nth-child(1) button")
    page.click("#row-t002")

    def read_state():
        values = page.locator("#limits input").evaluate_all("(inputs) => inputs.map(({ value }) => value)")
        return values, [page.inner_text(selector) for selector in ("#command", "#detail-title", "#trials")]

    expected_state = read_state()
    page.reload()
    assert read_state() == expected_state
    assert page.inner_text("#command") != initial_command
    page.click("#reset")
    assert page.inner_text("#command") == initial_command

    page.goto(f"{page.url.partition('#')[0]}#map_drop=7&conf=x&target=none&trial=none&sort=none&prefer=none")
    page.reload()
    assert page.inner_text("#command") == initial_command
