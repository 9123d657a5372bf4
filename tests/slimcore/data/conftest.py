import pytest

from slimcore.data.dataset import DatasetRequirements
from slimcore.data.reader import read_dataset
from slimcore.data.synthetic import generate
from slimcore.errors import SlimError


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    directory = tmp_path / "cache"
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(directory))
    return directory


@pytest.fixture
def create_dataset(tmp_path):
    """Return a function that generates a small dataset and returns its directory."""

    def create_dataset(task="detect", name="set", **options):
        generate(tmp_path / name, task=task, **{"train": 4, "val": 2, "imgsz": 32} | options)
        return tmp_path / name

    return create_dataset


@pytest.fixture
def read_task_dataset():
    return lambda source, task="detect", **requirements: read_dataset(
        source, DatasetRequirements(task=task, **requirements)
    )


@pytest.fixture
def get_error_message(read_task_dataset):
    """Return a function that reads an invalid dataset and returns the one-line error message."""

    def get_error_message(*arguments, **requirements):
        with pytest.raises(SlimError) as error:
            read_task_dataset(*arguments, **requirements)
        assert "\n" not in str(error.value)
        return str(error.value)

    return get_error_message
