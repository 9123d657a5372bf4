import pytest
import torch
from torch.testing import assert_close

from slimcore.config.stage_settings import TrainSettings
from slimcore.errors import SlimError
from slimcore.training.augmentation import device_batches, image_pool
from slimcore.training.batch_source import (
    explain_augmentation,
    iterate_training_batches,
    uses_device_augmentation,
)
from slimcore.training.recipe import Recipe

NO_AUGMENTATION = dict.fromkeys(["mosaic", "scale", "translate", "fliplr", "hsv_h", "hsv_s", "hsv_v"], 0.0)


def list_batches(dataset, args, hardware, augmentation):
    training = TrainSettings(batch=8, augmentation=augmentation)
    recipe = Recipe(optimizer="sgd", lr=0, epochs=2, images=96, train=training)
    return [
        {key: batch[key] for key in ("img", "batch_idx", "cls", "bboxes")}
        for batch in iterate_training_batches(dataset, args, recipe, hardware)
    ]


@pytest.fixture(params=[96, 20], ids=["resident", "streaming"])
def pool_slot_count(request, monkeypatch):
    monkeypatch.setattr(image_pool, "count_pool_slots", lambda *_: request.param)
    return request.param


def test_each_epoch_has_every_image_in_the_host_loaders_order(
    trained_model_and_dataset, cpu, pool_slot_count
):
    start, dataset = trained_model_and_dataset
    actual, expected = (
        list_batches(dataset, start.args | NO_AUGMENTATION, cpu, name) for name in ("device", "ultralytics")
    )
    assert len(actual) == 24
    assert_close(actual, expected)


def test_mosaics_read_the_images_that_their_labels_describe(
    trained_model_and_dataset, cpu, pool_slot_count, monkeypatch
):
    start, dataset = trained_model_and_dataset
    decoded = image_pool.ImageDecoder(dataset, start.args).decode_images(range(96))
    pack_images, render_images, sources = device_batches.pack_images, device_batches.render_images, []

    def record_sources(images, *arguments):
        sources.append([[tile.source for tile in image.layers[0].tiles] for image in images])
        return pack_images(images, *arguments)

    def check_pool(pool, tiles, **arguments):
        assert len(pool) <= pool_slot_count
        assert torch.equal(pool[tiles[:, 0, :, 0]], decoded[torch.tensor(sources[-1])])
        return render_images(pool, tiles, **arguments)

    monkeypatch.setattr(device_batches, "pack_images", record_sources)
    monkeypatch.setattr(device_batches, "render_images", check_pool)
    list_batches(dataset, start.args, cpu, "device")
    assert len(set(sources[-1][0])) > 1


def test_auto_uses_a_gpu_or_names_the_unsupported_setting(trained_model_and_dataset):
    (start, dataset), auto = trained_model_and_dataset, TrainSettings(augmentation="auto")
    assert uses_device_augmentation(dataset, start.args, auto, has_gpu=True)
    assert not uses_device_augmentation(dataset, start.args, auto, has_gpu=False)
    assert explain_augmentation(dataset, start.args, auto, has_gpu=True) is None
    args = start.args | {"cutmix": 0.2}
    assert "`cutmix`" in explain_augmentation(dataset, args, auto, has_gpu=True)
    with pytest.raises(SlimError, match="does not support the checkpoint's `cutmix`"):
        uses_device_augmentation(dataset, args, TrainSettings(augmentation="device"), has_gpu=False)
