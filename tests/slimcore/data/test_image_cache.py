import gc
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from ultralytics.utils import DEFAULT_CFG_DICT

from slimcore.data import image_cache
from slimcore.data.dataset import DatasetRequirements
from slimcore.data.reader import read_dataset
from slimcore.data.synthetic import generate
from slimcore.errors import SlimError
from slimcore.yolo.images import build_dataset


def load_pixels(dataset, imgsz=48):
    images = build_dataset(dataset, dataset.splits["val"], DEFAULT_CFG_DICT | {"imgsz": imgsz}, augment=False)
    return torch.stack([images[index]["img"] for index in range(len(images))])


def create_non_square_dataset(directory, task="detect"):
    data = generate(directory, task=task, train=2, val=4, seed=sum(directory.name.encode()))
    for index, file in enumerate(sorted(directory.rglob("*.jpg"))):
        Image.open(file).resize((37 + 20 * index, 71)).save(file)
    return data


@pytest.mark.parametrize("task", ["detect", "classify"])
def test_cached_images_equal_decoded_files(task, tmp_path, monkeypatch):
    data = create_non_square_dataset(tmp_path, task)
    cached, uncached = (read_dataset(data, DatasetRequirements(task=task)) for _ in range(2))
    load_pixels(cached)
    monkeypatch.setattr(image_cache, "MAX_MEMORY_FRACTION", 0)
    expected = load_pixels(uncached)
    shutil.rmtree(tmp_path)
    assert torch.equal(load_pixels(cached), expected)
    with pytest.raises(SlimError, match="is missing"):
        load_pixels(uncached)


def test_cache_is_shared_between_processes_and_freed_with_dataset(tmp_path):
    def list_shared_files():
        return {
            str(link.resolve()) for link in Path("/proc/self/fd").iterdir() if "memfd" in str(link.resolve())
        }

    gc.collect()
    before = list_shared_files()
    dataset = read_dataset(create_non_square_dataset(tmp_path), DatasetRequirements(task="detect"))
    load_pixels(dataset)
    cache, sample = image_cache.get_image_cache(dataset, 48), dataset.splits["val"][0]
    script = (
        "import pickle, sys; cache_class, shapes, sample = pickle.load(sys.stdin.buffer);"
        "print(cache_class(shapes).get_image(sample, None).sum())"
    )
    payload = pickle.dumps(
        (image_cache.SharedImageCache, image_cache._compute_decoded_shapes(dataset, 48), sample)
    )
    total = subprocess.check_output([sys.executable, "-c", script], input=payload)
    assert int(total) == cache.get_image(sample, None).sum() > 0
    assert len(list_shared_files() - before) == 1
    del dataset, cache
    gc.collect()
    assert list_shared_files() <= before


def test_changed_image_or_imgsz_misses_cache(tmp_path):
    data = create_non_square_dataset(tmp_path)
    first = read_dataset(data, DatasetRequirements(task="detect"))
    before, file = load_pixels(first), first.splits["val"][0].image
    Image.open(file).rotate(180).save(file)
    assert not torch.equal(load_pixels(read_dataset(data, DatasetRequirements(task="detect")))[0], before[0])
    assert load_pixels(first, 64).shape[-1] == 64


def test_caches_of_all_sizes_share_one_memory_limit(tmp_path, monkeypatch):
    data = create_non_square_dataset(tmp_path)
    first, second = (read_dataset(data, DatasetRequirements(task="detect")) for _ in range(2))
    # The other processes of the test run have caches too.
    monkeypatch.setattr(image_cache.psutil, "pids", lambda: [os.getpid()])
    monkeypatch.setattr(image_cache, "_NAME_PREFIX", "memory-limit-test-")
    memory_bytes = 2.6 * image_cache.compute_decoded_bytes(first, 64)
    monkeypatch.setattr(image_cache, "_get_memory_limit", lambda: memory_bytes)
    assert image_cache.get_image_cache(first, 64)
    assert image_cache.get_image_cache(second, 64)
    assert image_cache.get_image_cache(second, 60) is None
    del first
    assert image_cache.get_image_cache(second, 60)
    assert list(image_cache._caches[second]) == [60]
