"""The candidate input shapes, and how `imgsz` and `search.imgsz` resolve to them."""

from pathlib import Path

import numpy as np
import pytest

from slimcore.data.dataset import Dataset, Sample
from slimcore.errors import SlimError
from slimcore.yolo.checkpoint import load_checkpoint, save_checkpoint
from sweeps.config.schema import SweepSettings, read_settings
from sweeps.planning import migration, resume
from sweeps.planning.input_shapes import list_smaller_sizes
from sweeps.planning.preflight import run_preflight
from sweeps.planning.resources import NodeResources
from tracking.records import TrialRecord
from tracking.storage.sweep_directory import SweepDirectory
from tracking.storage.trial_repository import TrialRepository

WIDE, TALL, SQUARE = (1080, 1920), (1920, 1080), (500, 500)


def create_dataset(image_shapes, box_fraction=0.2, task="detect"):
    boxes = np.array([[0.5, 0.5, box_fraction, box_fraction]], np.float32)
    samples = [
        Sample(image=Path(), sha256="", shape=shape, classes=np.zeros(1, np.float32), boxes=boxes)
        for shape in image_shapes
    ]
    return Dataset(source=Path(), root=Path(), task=task, names={}, splits={"train": samples}, digest="")


def test_shapes_follow_the_aspect_ratio_and_start_by_omitting_padding():
    expected = [(160, 256), (128, 224), (96, 160), (64, 128), (64, 96)]
    assert list_smaller_sizes(create_dataset([WIDE]), 256, 32) == expected
    assert list_smaller_sizes(create_dataset([WIDE] * 19 + [TALL]), 256, 32) == expected
    assert list_smaller_sizes(create_dataset([TALL]), 256, 32) == [size[::-1] for size in expected]


@pytest.mark.parametrize(
    "dataset",
    [create_dataset([SQUARE]), create_dataset([WIDE, TALL]), create_dataset([WIDE], task="classify")],
)
def test_square_images_mixed_orientations_and_classifiers_get_squares(dataset):
    assert list_smaller_sizes(dataset, 256, 32) == [224, 160, 128, 96]


def test_small_objects_limit_the_downscaling():
    assert list_smaller_sizes(create_dataset([SQUARE], box_fraction=0.01), 640, 32)[-1] == 448
    assert list_smaller_sizes(create_dataset([SQUARE], box_fraction=0.2), 640, 32)[-1] == 256


def test_sides_are_at_least_two_strides_and_at_most_the_baselines():
    assert list_smaller_sizes(create_dataset([WIDE]), 64, 32) == []
    assert list_smaller_sizes(create_dataset([WIDE]), 256, 64) == [(128, 256), (128, 192), 128]
    assert list_smaller_sizes(create_dataset([SQUARE]), (128, 256), 32) == [128, 96, 64]


@pytest.mark.parametrize(
    ("dimension", "expected"),
    [
        ([416, 320, [192, 320]], ["416x416", "320x320", "192x320"]),
        ([192, 320], ["192x192", "320x320"]),
        ([320, "320x320", [320, 320]], ["320x320"]),
        ("192x320", ["192x320"]),
        (320, ["320x320"]),
        ("Auto", "auto"),
    ],
)
def test_search_imgsz_is_a_list_of_choices(dimension, expected):
    assert SweepSettings(model="m", data="d", search={"imgsz": dimension}).search["imgsz"] == expected


@pytest.mark.parametrize(
    "dimension", ["[]", "{low: 64, high: 96}", "", "[64, big]", "[[1, 2, 3]]", "[16]", "true"]
)
def test_invalid_search_imgsz_names_its_line(dimension, tmp_path):
    file = tmp_path / "sweep.yaml"
    file.write_text(f"model: m\ndata: d\nsearch:\n  imgsz: {dimension}\n")
    with pytest.raises(SlimError, match=r"sweep\.yaml\D+4.*imgsz"):
        read_settings(file, {})


@pytest.fixture
def create_plan(trained_checkpoint_path, get_dataset_path, tmp_path):
    """The model's own size is 128."""
    model_path = tmp_path / "model.pt"
    save_checkpoint(load_checkpoint(trained_checkpoint_path).with_input_size(128), model_path)

    def create_plan(overrides=None, previous=None, file=None):
        inputs = {"model": model_path, "data": get_dataset_path("detect"), **(overrides or {})}
        return run_preflight(read_settings(file, inputs), [NodeResources(cpus=2, gpus=0)], previous)

    return create_plan


def test_shape_is_searched_unless_imgsz_is_given(create_plan):
    plan = create_plan()
    assert (plan.settings.imgsz, plan.report.searched_shapes[0]) == (128, "128x128")
    assert plan.resized_shapes == list(plan.report.searched_shapes[1:]) != []
    assert "imgsz" not in create_plan({"imgsz": 128}).settings.get_search_dimensions()
    assert create_plan({"imgsz": 96, "search.imgsz": [96, [64, 96]]}).resized_shapes == ["64x96"]
    with pytest.raises(SlimError, match="multiple of the model's stride"):
        create_plan({"search.imgsz": [96, 100]})


def test_resumed_sweep_keeps_its_shapes_unless_the_settings_name_others(create_plan, tmp_path):
    directory = SweepDirectory(tmp_path / "sweep")
    searched = resume.write_sweep(directory, create_plan({"search.imgsz": [128, 32]}), None)
    for plan in (
        create_plan(previous=searched),
        create_plan(previous=searched, file=directory.settings.path),
    ):
        assert plan.resized_shapes == ["32x32"]
        assert resume.read_resumable_sweep(directory, plan)
    assert create_plan({"imgsz": 128}, searched).settings.search["imgsz"] == ["128x128"]

    fixed = resume.write_sweep(directory, create_plan({"imgsz": 128}), None)
    assert create_plan(previous=fixed).report.searched_shapes == ()
    repository = TrialRepository(directory)
    repository.save_trial(TrialRecord(id="t001", status="complete", settings={"ratio": 0.5}, started=0))
    dimensions = create_plan({"search.imgsz": "auto"}, fixed).settings.get_search_dimensions()
    migration.record_fixed_settings(repository, fixed, dimensions)
    assert repository["t001"].settings["imgsz"] == dimensions["imgsz"][0] == "128x128"
