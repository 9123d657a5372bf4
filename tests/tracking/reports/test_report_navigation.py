"""The whole report by keyboard, and on a touch screen that is 390 px wide."""

import base64
import io
import typing

import pytest
from PIL import Image

from slimcore.results import Detection, ExampleImage, Histogram, Task
from tracking.reports.html_report import write_report

LONG_NAME = "a_very_long_name_without_any_spaces_in_it_at_all"
LIST_CLIPPED_SCRIPT = """() => {
    const getRight = (node) => node.getBoundingClientRect().right;
    const getContainer = (node) => node.parentElement.closest(".scroll, section") ?? document.body;
    return [...document.querySelectorAll("body *")]
        .filter((node) => !node.closest("svg") && node.checkVisibility())
        .filter((node) => getRight(node) > getRight(getContainer(node)) + 1)
        .map((node) => `${node.tagName} ${node.textContent.slice(0, 40)}`);
}"""
FOCUSABLE_SELECTOR = "button:visible, input:visible, select:visible, summary, #trials tbody tr"


@pytest.fixture
def create_task_sweep(record_factory, create_counted_trial):
    """A function that returns the trials and the sweep's fields for a task, with every section filled."""

    def create_sweep(task):
        jpeg = io.BytesIO()
        Image.new("RGB", (64, 36), "gray").save(jpeg, "JPEG")
        outline = "" if task == "classify" else "100,100 600,100 600,500 100,500"
        detection = Detection(1, 0.9, outline, "200,200 300,300" if task == "pose" else "")
        trials = []
        for index, (score, ms) in enumerate(
            [(0.8, 10), (0.795, 5), (0.75, 2), (0.7, 1.5), (0.77, 6), (0.6, 1)]
        ):
            name = f"t{index:03}" if index else "base"
            trial = create_counted_trial(name, score, ms, {"ship": 0.9, LONG_NAME: 0.9 - index / 100})
            updates = {"marks": ((detection,),), "gammas": Histogram(width=0.5, counts=(1, 3))}
            if task == "classify":
                counts = trial.measures.val.deployment_counts.model_copy(update={"size_objects": (0,) * 4})
                updates["val"] = trial.measures.val.model_copy(
                    update={"per_class": (), "deployment_counts": counts}
                )
            trial.timings[LONG_NAME] = trial.timings["host CPU"]
            trials.append(trial.model_copy(update={"measures": trial.measures.model_copy(update=updates)}))
        trials += [
            record_factory.create_unfinished_trial(
                "t006", "failed", reason=f"Cannot read /{LONG_NAME}/best.pt."
            ),
            record_factory.create_unfinished_trial("t007", "running"),
            create_counted_trial(
                "ref-1", 0.7, 4, {"ship": 0.9, LONG_NAME: 0.9}, reference=f"/{LONG_NAME}.pt"
            ),
        ]
        example = ExampleImage(
            name="a.jpg", jpeg=base64.b64encode(jpeg.getvalue()).decode(), labels=(detection,)
        )
        return trials, {
            "task": task,
            "name": LONG_NAME,
            "class_names": ("ship", LONG_NAME),
            "targets": (LONG_NAME, "host CPU"),
            "examples": (example,),
            "settings": {"limits": {"min_recall": {LONG_NAME: 0.1}}},
        }

    return create_sweep


def is_in_viewport(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


def swipe(page, points):
    """Touch the first of `points` and move through the others. Yields after each move."""
    session = page.context.new_cdp_session(page)
    for index, (x, y) in enumerate(points):
        event_type = "touchMove" if index else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y}]})
        page.evaluate("() => new Promise(requestAnimationFrame)")
        yield
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


@pytest.mark.parametrize("task", typing.get_args(Task))
def test_running_sweep_fits_390_px_and_tab_reaches_every_control(open_report, create_task_sweep, task):
    trials, sweep_fields = create_task_sweep(task)
    page = open_report(trials, live=True, is_phone=True, **sweep_fields)
    page.uncheck("#auto-reload")
    page.click("#more-limits summary")
    assert page.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [390, 390]
    assert page.evaluate(LIST_CLIPPED_SCRIPT) == []
    assert min(slider.bounding_box()["width"] for slider in page.locator("[type=range]").all()) > 300
    assert page.is_visible("#conf") == page.is_visible("#sizes") == (task != "classify")
    assert page.locator(".annotated-image").count() == 2

    # The table omits columns, which the detail view has.
    assert page.locator("#trials th:visible").count() == 5
    assert "Parameters\n500 k" in page.inner_text("#results")
    page.press("#show-precision", "Space")
    assert page.locator("#classes th:visible").all_inner_texts() == [
        *("", "Precision"),
        *("Class", "objects", "base", "t001", "change"),
    ]

    expected_ids = page.locator(FOCUSABLE_SELECTOR).evaluate_all("(nodes) => nodes.map(({ id }) => id)")
    page.focus("#auto-reload")
    page.evaluate(
        "() => { focusedIds = []; addEventListener('focusout', ({ target }) => focusedIds.push(target.id)); }"
    )
    for _ in expected_ids:
        page.keyboard.press("Tab")
    assert page.evaluate("focusedIds") == expected_ids


def test_dragged_slider_stays_in_position_and_a_swipe_scrolls_past_the_chart(open_report, create_task_sweep):
    trials, sweep_fields = create_task_sweep("detect")
    page = open_report(trials, is_phone=True, **sweep_fields)
    page.fill("#map_drop", "0.001")
    slider = page.locator("#latency_ms-slider")
    box = slider.bounding_box()
    points = [
        (box["x"] + box["width"] * fraction, box["y"] + box["height"] / 2)
        for fraction in (0.98, 0.9, 0.5, 0.1)
    ]
    summaries = {page.inner_text("#pick-preview")}
    for _ in swipe(page, points):
        assert slider.bounding_box() == box
        assert is_in_viewport(page, "#pick-preview")
        summaries.add(page.inner_text("#pick-preview"))
    assert summaries == {"Keep the base model", "No pick"}
    page.wait_for_function("() => location.hash.includes('latency_ms%3A')")

    chart = page.locator("#pareto-chart")
    chart.evaluate("(node) => node.scrollIntoView({ block: 'center' })")
    read_ranges = "(node) => [node.layout.xaxis.range, node.layout.yaxis.range]"
    ranges, scroll_y = chart.evaluate(read_ranges), page.evaluate("scrollY")
    list(swipe(page, [(150 + 10 * step, 500 - 40 * step) for step in range(5)]))
    page.wait_for_function("(initialY) => scrollY > initialY", arg=scroll_y)
    assert chart.evaluate(read_ranges) == ranges


def test_tap_on_a_point_opens_its_details(open_report, record_factory):
    page = open_report(record_factory.create_trials(), is_phone=True)
    page.locator("#pareto-chart .point").first.tap(force=True)
    page.wait_for_selector("#detail-title:text('Trial t003')")
    assert is_in_viewport(page, "#detail-title")


def test_selected_trial_opens_in_the_viewport_and_escape_returns(open_report, record_factory):
    trials = [
        record_factory.create_trial(f"t{index:03}", 0.5 + index / 200, 1 + index / 10)
        for index in range(1, 40)
    ]
    page = open_report([record_factory.create_trial("base"), *trials])
    page.press("#row-t002", "Enter")
    assert page.inner_text(":focus") == "Trial t002"
    assert is_in_viewport(page, "#detail-title")
    assert is_in_viewport(page, "#properties")
    assert "does not meet --max-map-drop 0.01: it has a drop of 0.2900" in page.inner_text("#detail-note")

    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#detail-title") == "Trial t003"
    page.keyboard.press("Escape")
    assert page.get_attribute(":focus", "id") == "row-t003"
    assert is_in_viewport(page, "#row-t003")

    page.press("#skip-trials", "Enter")
    assert page.get_attribute(":focus", "id") == "detail-title"

    page.evaluate("scrollTo(0, 0)")
    page.locator("#pareto-chart .point").first.click(force=True)
    page.wait_for_selector("#detail-title:text('Trial t001')")
    assert is_in_viewport(page, "#detail-title")
    page.click("#leave-detail")
    assert is_in_viewport(page, "#pareto-chart")


def test_automatic_reload_keeps_the_focus_and_can_be_turned_off(open_report, record_factory, sweep_directory):
    trials = record_factory.create_trials()
    open_report([]).clock.install()
    page = open_report(trials, live=True)
    page.press("#auto-reload", "Space")
    page.evaluate("isFirstLoad = true")
    write_report(
        sweep_directory, record_factory.create_sweep(), [*trials, record_factory.create_trial("t005", 0.8, 1)]
    )
    page.clock.run_for(31_000)
    assert page.evaluate("isFirstLoad")

    page.press("#auto-reload", "Space")
    page.focus("#row-t003")
    page.clock.run_for(31_000)
    page.wait_for_selector("#pick-summary >> text=t005")
    assert page.get_attribute(":focus", "id") == "row-t003"
    assert not page.is_visible("#auto-reload")
