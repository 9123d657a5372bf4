from slimcore.data.dataset import DatasetRequirements
from slimcore.data.reader import read_dataset
from slimcore.data.synthetic import generate
from sweeps.execution.data_transfer import fetch_dataset_from_driver


def test_node_fetches_only_damaged_or_missing_images_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data_path = generate(tmp_path / "data", train=4, val=2, test=0, imgsz=64)
    dataset = read_dataset(data_path, DatasetRequirements(task="detect"))
    requested_paths = []

    def read_files(paths):
        requested_paths.extend(paths)
        return [path.read_bytes() for path in paths]

    copies = fetch_dataset_from_driver(dataset, read_files).splits["train"]
    copies[0].image.write_bytes(copies[2].image.read_bytes())
    copies[1].image.unlink()
    requested_paths.clear()
    fetch_dataset_from_driver(dataset, read_files)

    originals = dataset.splits["train"]
    assert requested_paths == [originals[0].image, originals[1].image]
    for copy, original in zip(copies, originals, strict=True):
        assert copy.image.read_bytes() == original.image.read_bytes()
