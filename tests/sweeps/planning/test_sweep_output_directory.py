"""Protection of a resumed sweep's inputs."""

import shutil

import pytest

from slimcore.data.dataset import DatasetRequirements
from slimcore.data.reader import read_dataset
from slimcore.errors import SlimError
from sweeps.config.schema import SweepSettings
from sweeps.planning.output_directory import check_sweep_directory
from tracking.storage.sweep_directory import SweepDirectory


@pytest.fixture
def check_resume(get_dataset_path, tmp_path):
    data_path = shutil.copytree(get_dataset_path("detect").parent, tmp_path / "dataset") / "data.yaml"
    dataset = read_dataset(data_path, DatasetRequirements(task="detect"))
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/sweep.json").write_text("{}")

    def check_with_overrides(**overrides):
        settings = SweepSettings.parse({"model": "best.pt", "data": str(data_path)} | overrides)
        check_sweep_directory(SweepDirectory(tmp_path / "sweep"), settings, dataset)

    return check_with_overrides


def test_resume_rejects_new_database_in_dataset(check_resume, tmp_path):
    database = tmp_path / "dataset/images/mlflow.db"
    with pytest.raises(SlimError, match="part of the dataset"):
        check_resume(tracking={"uri": f"sqlite:///{database}"})
    database.touch()
    check_resume(tracking={"uri": f"sqlite:///{database}"})


@pytest.mark.parametrize("parent", ["sweep/stages", "other-disk"])
def test_resume_rejects_input_in_symlinked_stage_store(check_resume, tmp_path, parent):
    (tmp_path / "other-disk").mkdir()
    (tmp_path / "sweep/stages").symlink_to(tmp_path / "other-disk")
    with pytest.raises(SlimError, match="stage store"):
        check_resume(references=[str(tmp_path / parent / "finetune-0/model.pt")])
