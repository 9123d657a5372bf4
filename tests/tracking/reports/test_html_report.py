import base64
import io
import math
import shlex

import pytest
from PIL import Image

from slimcore.results import (
    AccuracyMetrics,
    ConvertedEvaluation,
    Detection,
    EpochMetrics,
    ExampleImage,
    Histogram,
    LayerChange,
    LevelChange,
)
from tracking.analysis.deployment import compute_deployment_metrics
from tracking.analysis.results_table import ResultsTable
from tracking.analysis.selection import select_model
from tracking.limits import Limits
from tracking.reports.html_report import write_report


def read_column(page, column_number):
    return page.locator(f"#trials td:nth-child({column_number})").all_text_contents()


def test_report_shows_pick_and_release_command_in_viewport(open_report, record_factory, sweep_directory):
    page = open_report(record_factory.create_trials())
    assert page.inner_text("#pick-summary") == "t001, 2.0× as fast"
    command = [
        "slimsweep",
        "release",
        sweep_directory.root.path,
        "--trial",
        "t001",
        "--max-map-drop",
        "0.01",
        "--out",
        "release",
    ]
    assert shlex.split(page.inner_text("#command")) == command
    for selector in ("#command", "#pareto-chart"):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] < 720
    assert "mAP50-95, test\t0.7800\t0.7700" in page.inner_text("#comparison")
    assert "standard error of ±0.0050" in page.inner_text("#pick-reason")
    assert "The loss became NaN." in page.inner_text("#unfinished")
    assert page.locator(".note:visible").count() == 0

    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_report_with_invalid_baseline_has_no_pick_and_lists_dataset_warnings(open_report, record_factory):
    trials = [record_factory.create_trial("base", 0.005), record_factory.create_trial("t001", 0.0, 2)]
    page = open_report(
        trials, images={"train": 80, "val": 3}, dataset_warnings=("<b>Classes</b> are absent",)
    )
    assert "Likely causes" in page.inner_text("#baseline-error")
    assert page.locator("#command, #pick-summary, .picked").count() == 0
    assert len(read_column(page, 1)) == 2
    size_warning, stored_warning = page.locator("#dataset-warnings li").all_text_contents()
    assert "only 3 images" in size_warning
    assert stored_warning == "<b>Classes</b> are absent"


def test_default_drop_limit_is_relative_to_a_low_baseline(open_report, record_factory):
    page = open_report(
        [
            record_factory.create_trial("base", 0.04),
            record_factory.create_trial("t001", 0.039, 5),
            record_factory.create_trial("t002", 0.031, 2),
        ]
    )
    assert page.inner_text("#pick-summary").startswith("t001")
    assert "--max-map-drop 0.002" in page.inner_text("#command")


def test_report_counts_unmeasured_models_and_adds_trust_flag(open_report, record_factory):
    page = open_report(
        [*record_factory.create_trials(), record_factory.create_trial("t005", timings={})],
        settings={"trust_model": True},
    )
    assert page.inner_text("#pick-reason").endswith("no latency measurement on this target: 1.")
    assert "--trust-model" in page.inner_text("#command").split()


def test_report_pick_matches_select_model_for_each_limit_and_target(
    open_report, record_factory, parse_release_command
):
    target_name, trials = "pi's <b>", record_factory.create_trials()
    for trial, ms in zip(trials, (100, 90, 80, 30), strict=False):
        trial.timings[target_name] = record_factory.create_timings(ms, baseline_ms=100)["host CPU"]
    sweep_fields = {"targets": ("host CPU", target_name), "settings": {"limits": {"max_params": 550_000}}}
    page, picks = open_report(trials, **sweep_fields), []

    def record_selection():
        parameters = parse_release_command(page)
        limits = Limits.parse({name: parameters[name] for name in Limits.model_fields if name in parameters})
        sweep = record_factory.create_sweep(**sweep_fields)
        picks.append(
            select_model(ResultsTable.from_records(sweep, trials, parameters.get("target")), limits).trial
        )
        assert parameters["trial"] == picks[-1]
        assert page.inner_text("#trials .picked td:first-child") == picks[-1]
        assert f"{picks[-1]} · pick" in page.text_content("#pareto-chart")

    for control, value in [
        ("#map_drop-slider", 50),
        ("#target", target_name),
        ("#params-slider", 100),
        ("#map_drop", 0.0099),
        ("#map_drop", 0.05),
        ("#gflops-slider", 0),
        ("#latency_ms", 80),
    ]:
        if control == "#target":
            page.select_option(control, value)
        else:
            page.fill(control, str(value))
        record_selection()
    assert picks == ["t002", "t002", "t003", "base", "t003", "t002", "t002"]
    assert page.text_content("#pareto-chart .xtitle") == f"Latency on {target_name} (ms)"
    for control, value, expected_reason in [
        ("#latency_ms", 79, "The closest is t002: it has a latency of 80.0 ms"),
        ("#map_drop", 2, "from 0 to 1"),
    ]:
        page.fill(control, str(value))
        assert expected_reason in page.inner_text("#pick-reason")
        assert not page.is_visible("#command")


def test_report_shows_faster_reference_without_picking_it(open_report, record_factory):
    page = open_report(
        [
            *record_factory.create_trials(),
            record_factory.create_trial(
                "ref-1", 0.8, 4, reference="/m/small/weights/best.pt", settings={}, prune=None
            ),
        ]
    )
    assert page.inner_text("#pick-summary") == "t001, 2.0× as fast"
    assert "small/best.pt also satisfies them, and is 2.5× as fast." in page.inner_text("#pick-reason")
    assert "small/best.pt" in page.text_content("#pareto-chart")
    assert "3 of 4 trials complete" in page.inner_text("header")


def test_report_compares_gamma_histograms_and_detections_with_baseline(open_report, record_factory):
    def add_histogram_and_detections(trial, counts, *detections):
        updates = {"gammas": Histogram(width=0.5, counts=counts), "marks": (detections,)}
        return trial.model_copy(update={"measures": trial.measures.model_copy(update=updates)})

    jpeg = io.BytesIO()
    Image.new("RGB", (40, 20)).save(jpeg, "JPEG")
    box = "500,0 1000,0 1000,500 500,500"
    example = ExampleImage(
        name="a.jpg", jpeg=base64.b64encode(jpeg.getvalue()).decode(), labels=(Detection(1, 1, box),)
    )
    trial = record_factory.create_trial(
        "t001", ms=5, prune=record_factory.create_prune_report(gammas=Histogram(width=0.25, counts=(4,)))
    )
    page = open_report(
        [
            add_histogram_and_detections(record_factory.create_trial("base"), (1, 3)),
            add_histogram_and_detections(trial, (0, 2), Detection(1, 0.9, box)),
        ],
        examples=(example,),
    )
    assert page.evaluate("() => $('#gammas .plot').data.map((line) => line.y)") == [
        [0.5, 1.5, 0],
        [4, 0],
        [0, 2, 0],
    ]
    assert page.inner_text(".pair").splitlines() == [
        "base: 0 detected, 1 labeled",
        "t001: 1 detected, 1 labeled",
    ]
    assert page.text_content(".detection title") == "buoy 0.90"
    left, top, right, bottom = page.evaluate("""() => {
        const box = $('.detection polygon').getBoundingClientRect();
        const image = $('.pair > :last-child img').getBoundingClientRect();
        const normalizeX = (x) => (x - image.left) / image.width;
        const normalizeY = (y) => (y - image.top) / image.height;
        return [normalizeX(box.left), normalizeY(box.top), normalizeX(box.right), normalizeY(box.bottom)];
    }""")
    assert [left, top, right, bottom] == pytest.approx([0.5, 0, 1, 0.5], abs=0.02)


def test_report_switches_axis_and_sorts_trials(open_report, record_factory):
    page = open_report(record_factory.create_trials())
    assert page.text_content("#pareto-chart .xtitle") == "Latency on host CPU (ms)"
    page.click("#axes >> text=GFLOPs")
    pareto_gflops = page.evaluate(
        "() => $('#pareto-chart').data.find((trace) => trace.name === 'Pareto front').x"
    )
    assert pareto_gflops == [1, 2.5, 5]
    assert read_column(page, 1) == ["t002", "t001", "t003", "base", "t004"]
    for _ in range(2):
        page.click("#trials th:nth-child(3) button")
    assert read_column(page, 1) == ["base", "t001", "t003", "t002", "t004"]


def test_selecting_trial_renders_its_details(open_report, record_factory):
    levels = LevelChange(removed=("P5",), kept=("P3", "P4"), object_sizes=(4, 38))
    prune = record_factory.create_prune_report(levels=levels, removed_blocks=("model.4.m.1",))
    page = open_report(
        [
            *record_factory.create_trials(),
            record_factory.create_trial("t005", 0.7, 8, prune=prune, extends="t002"),
        ]
    )
    page.click("#trials td:text('t005')")
    for expected in ("cosine", "model.4.m.1", "P5", "4 to 38 px", "continues\nt002"):
        assert expected in page.inner_text("#properties")
    assert page.evaluate("() => $('#channels .plot').data.map((bars) => bars.y)") == [[32] * 3, [16] * 3]
    assert page.evaluate("() => $('#losses .plot').data[0].y") == [3, 2, 1]
    assert "ship\t–\t0.8000\t0.7000\t−0.1000" in page.inner_text("#classes")

    page.locator("#pareto-chart .point").first.click(force=True)
    page.wait_for_selector("#detail-title:text('Trial t003')")


def test_trial_rows_support_keyboard_navigation(open_report, record_factory):
    page = open_report(record_factory.create_trials())
    table_rows = page.locator("#trials tbody tr")
    table_rows.first.focus()
    for key, expected_trial in [("Tab", "t001"), ("Shift+Tab", "t002")]:
        page.keyboard.press(key)
        assert page.text_content("#trials tr:focus td") == expected_trial

    assert page.inner_text("#detail-title") == "Trial t001"
    page.keyboard.press("Enter")
    assert page.inner_text("#detail-title") == "Trial t002"

    page.keyboard.press("Escape")
    assert page.text_content("#trials tr:focus td") == "t002"
    initial_scroll_y = page.evaluate("scrollY")
    page.keyboard.press("PageDown")
    page.wait_for_function("(initialY) => scrollY > initialY", arg=initial_scroll_y)

    table_rows.last.focus()
    page.keyboard.press("Tab")
    assert page.locator("#trials tr:focus").count() == 0


def test_report_escapes_user_text(open_report, record_factory):
    text = "</script><img src=x><b id=injected>'\"&amp; {{ 1 }} 船"
    trials = [
        record_factory.create_trial("base", classes=(text,)),
        record_factory.create_trial("t001", ms=5, classes=(text,), settings={"schedule": text}),
        record_factory.create_unfinished_trial("t002", "failed", reason=text),
        record_factory.create_trial("ref-1", reference=text.replace("/", "")),
    ]
    page = open_report(trials, name=text, model=text, data=text, targets=("host CPU", text))
    assert page.locator("#injected, img").count() == 0
    for selector in ("h1", "#classes", "#properties", "#trials", "#unfinished", "#target", "footer"):
        assert text in page.text_content(selector)


def test_report_renders_sweep_without_results(open_report, record_factory):
    diverged = record_factory.create_trial("t001", math.nan, curves=record_factory.create_curves(math.inf))
    for trials in (
        [],
        [record_factory.create_unfinished_trial("ref-1", "failed", reference="a.pt")],
        [
            record_factory.create_unfinished_trial("t001", "running"),
            diverged.model_copy(update={"id": "t002"}),
        ],
    ):
        assert open_report(trials).inner_text("#empty h2") == "No recommended model yet"


def test_classifier_report_picks_baseline_and_uses_top_1(open_report, record_factory):
    page = open_report(
        [record_factory.create_trial("base"), record_factory.create_trial("t001", 0.5, 5)], task="classify"
    )
    assert page.inner_text("#pick-summary") == "Keep the base model"
    assert "The closest is t001" in page.inner_text("#pick-reason")
    assert "top-1 accuracy" in page.inner_text("#comparison")
    assert "mAP" not in page.inner_text("body")


def test_live_report_reloads_and_preserves_state(open_report, record_factory, sweep_directory):
    open_report([]).clock.install()
    page = open_report(
        [*record_factory.create_trials(), record_factory.create_unfinished_trial("t005", "running")],
        live=True,
    )
    page.fill("#map_drop", "0.05")
    page.click("#axes >> text=GFLOPs")
    write_report(
        sweep_directory,
        record_factory.create_sweep(),
        [*record_factory.create_trials(), record_factory.create_trial("t005", 0.76, 1)],
    )
    page.clock.run_for(31_000)
    page.wait_for_selector("#pick-summary >> text=t005")
    assert (page.input_value("#map_drop"), page.text_content("#pareto-chart .xtitle")) == ("0.05", "GFLOPs")
    assert not page.evaluate("sweep.live")


def test_report_with_1000_trials_loads_and_stays_under_10_mb(open_report, sweep_directory, record_factory):
    values = dict.fromkeys(("box", "cls", "dfl", "lr"), 1 / 3)
    curves = {"finetune": tuple(EpochMetrics(epoch=i + 1, values=values) for i in range(60))}
    prune = record_factory.create_prune_report(
        layers=[LayerChange(name=f"model.{i}.conv", before=64, after=24) for i in range(64)]
    )
    trials = [
        record_factory.create_trial(f"t{i:03}", i / 1e3, 1 + i % 9, curves=curves, prune=prune)
        for i in range(1000)
    ]
    page = open_report([record_factory.create_trial("base"), *trials])
    assert page.inner_text("#pick-summary") == "t999, 10.0× as fast"
    assert sweep_directory.report.read().count(b"model.63.conv") == 1
    assert len(sweep_directory.report.read()) < 10e6


@pytest.mark.parametrize("finetune_epochs", [1, 3, 40])
def test_each_stage_has_its_own_epoch_axis_with_distinct_ticks(open_report, record_factory, finetune_epochs):
    curves = {
        "sparse": record_factory.create_curves(5, 4)["finetune"],
        **record_factory.create_curves(*range(finetune_epochs, 0, -1)),
    }
    page = open_report(
        [record_factory.create_trial("base"), record_factory.create_trial("t001", ms=5, curves=curves)]
    )
    assert page.text_content("#losses .xtitle") == "Sparse epoch"
    assert page.locator("#losses .xtick").all_text_contents() == ["1", "2"]
    assert page.text_content("#losses .x2title") == "Fine-tuning epoch"
    expected_ticks = {1: ["1"], 3: ["1", "2", "3"], 40: ["10", "20", "30", "40"]}[finetune_epochs]
    assert page.locator("#losses .x2tick").all_text_contents() == expected_ticks
    # A stop reason counts fine-tuning epochs.
    assert page.evaluate("() => $('#losses .plot').data[1].x") == list(range(1, finetune_epochs + 1))


def test_report_shows_input_shapes_and_splits_the_speedup(open_report, record_factory):
    def create_int8_trial(name, float_score, score, ms, **overrides):
        trial = record_factory.create_trial(name, float_score, ms, **overrides)
        converted = ConvertedEvaluation(val=AccuracyMetrics(map50=0.9, map50_95=score), runtime="onnxruntime")
        measures = trial.measures.model_copy(update={"converted": {"onnxruntime:int8": converted}})
        timing = trial.timings["host CPU"].model_copy(update={"float32_median_ms": 15})
        return trial.model_copy(update={"measures": measures, "timings": {"host CPU": timing}})

    trials = [
        create_int8_trial("base", 0.8, 0.798, 10),
        create_int8_trial("base-32x64", 0.799, 0.797, 4, imgsz=(32, 64), prune=None, settings={}, curves={}),
        create_int8_trial("t001", 0.795, 0.793, 2, imgsz=(32, 64)),
    ]
    page = open_report(trials, imgsz=(64, 96), settings={"targets": {"host CPU": {"precision": "int8"}}})
    assert "detect at 64×96 px" in page.inner_text("header")
    assert read_column(page, 1) == ["t001", "base-32x64", "base"]
    assert read_column(page, 8) == ["32×64", "32×64", "64×96"]
    assert "val, fp32 → int8\t0.8000\t0.7930\t−0.0070" in page.inner_text("#comparison")
    assert "Input, px\t64×96\t32×64\t−67%" in page.inner_text("#comparison")
    assert page.inner_text("#gain h3") == "Sources of t001's speedup of 7.50× over the base model in fp32"
    assert page.locator("#gain li").all_text_contents() == [
        "precision 1.50×, score −0.0020",
        "input shape 2.50×, score −0.0010",
        "pruning 2.00×, score −0.0040",
    ]

    page.fill("#map_drop", "0.003")
    assert page.inner_text("#pick-summary") == "base-32x64, 2.5× as fast"
    assert page.inner_text("#detail-title") == "Base model at 32×64"
    assert page.locator("#gain li").count() == 2


def test_class_and_size_tables_equal_the_deployment_metrics(open_report, create_counted_trial):
    # Over 127 detections in a bin take several bytes in the page's encoding.
    object_counts = [300_000, 40]
    trials = [
        create_counted_trial("base", 0.8, 10, {"ship": 0.9, "buoy": 0.8}, object_counts),
        create_counted_trial("t001", 0.8, 5, {"ship": 0.9, "buoy": 0.75}, object_counts, seed=1),
    ]
    page = open_report(trials)

    def read_rows(selector):
        lines = page.locator(f"{selector} tbody tr").all_inner_texts()
        rows = (line.replace("−", "-").split("\t") for line in lines)
        return {name.split()[0]: [float(cell) for cell in cells] for name, *cells in rows}

    def list_expected_cells(before, after, *fields):
        pairs = [(getattr(before, field), getattr(after, field)) for field in fields]
        cells = [cell for old, new in pairs for cell in (old, new, new - old)]
        return pytest.approx([after.objects, *cells], abs=0.001, rel=0)

    for conf in (0.25, 0.01, 0.67):
        page.fill("#conf", str(conf))
        before, after = (compute_deployment_metrics(trial.measures.val, conf) for trial in trials)
        assert page.inner_text("#classes h3") == f"By class, on val at conf {conf}"
        assert read_rows("#classes") == {
            name: list_expected_cells(before.classes[name], group, "ap", "recall", "precision")
            for name, group in after.classes.items()
        }
        assert read_rows("#sizes") == {
            name: list_expected_cells(before.sizes[name], group, "recall")
            for name, group in after.sizes.items()
        }
        for label, field in (("Recall", "recall"), ("Precision", "precision")):
            cells = page.locator(f"#comparison tr:has-text('{label} at conf {conf}') td").all_text_contents()
            expected = [getattr(before, field), getattr(after, field)]
            assert [float(cell) for cell in cells[1:3]] == pytest.approx(expected, abs=0.001)
    assert list(read_rows("#classes")) == ["buoy", "ship"]


def test_report_with_1000_trials_and_80_classes_stays_under_14_mb(
    open_report, sweep_directory, create_counted_trial
):
    recalls = {f"class {index}": 0.8 for index in range(80)}
    template = create_counted_trial("t000", 0.8, 5, recalls, [2000] * 80, seed=1)
    trials = [template.model_copy(update={"id": f"t{index:03}"}, deep=True) for index in range(1000)]
    page = open_report([create_counted_trial("base", 0.8, 10, recalls, [2000] * 80), *trials])
    assert page.locator("#classes tbody tr").count() == 80
    assert len(sweep_directory.report.read()) < 14e6

    page.fill("#conf", "0.33")
    assert "0.05, 0.1, … 0.95" in page.inner_text("#pick-reason")
    page.fill("#conf", "0.35")
    assert "--conf 0.35" in page.inner_text("#command")
