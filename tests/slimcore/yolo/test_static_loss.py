import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from slimcore import api
from slimcore.config.stage_settings import TrainSettings
from slimcore.pruning.transforms.level_removal import remove_detection_heads
from slimcore.training.batch_source import iterate_training_batches
from slimcore.training.recipe import Recipe
from slimcore.yolo.loss import TaskLoss
from slimcore.yolo.static_loss import assignment
from slimcore.yolo.static_loss.loss import MIN_OBJECT_CAPACITY, StaticLoss, UnsupportedLossError

MODELS = [
    *(("yolov8n", "detect"), ("yolov10n", "detect"), ("yolo26n", "detect"), ("yolov8n-obb", "obb")),
    *(("yolo26n-obb", "obb"), ("yolo11n-seg", "segment"), ("yolo26n-seg", "segment")),
    *(("yolov8n-pose", "pose"), ("yolo26n-pose", "pose"), ("yolo11n-cls", "classify")),
]


@pytest.fixture
def create_inputs(get_dataset_path, cpu):
    def create(name, task, batch_size=4, **args):
        initial, dataset = api.load_model_and_dataset(
            f"{name}.yaml", get_dataset_path(task), imgsz=96, trust_model=False
        )
        initial.args.update(args, epochs=3)
        recipe = Recipe(optimizer="sgd", lr=0, epochs=1, images=96, train=TrainSettings(batch=batch_size))
        return initial, next(iterate_training_batches(dataset, initial.args, recipe, cpu))

    return create


def assert_equal_to_stock(initial, batch):
    """Compare each term, and the gradient at every output of the network, in two epochs."""
    torch.manual_seed(0)
    with torch.no_grad():
        outputs = initial.model.train()(batch["img"])
    # An untrained head predicts one box everywhere. Noise makes the anchors compete.
    outputs = tree_map_only(torch.Tensor, lambda x: (x + 0.5 * torch.randn_like(x)).requires_grad_(), outputs)
    leaves = [*tree_leaves(outputs), *(x.requires_grad_() for x in initial.model.model[-1].parameters())]
    stock, static = TaskLoss(initial.model, initial.args), StaticLoss(initial.model, initial.args)
    [padded] = static.pad_batches([batch])
    for _ in range(2):
        results = []
        for loss, labels in ((stock, batch), (static, padded)):
            total, terms = loss(outputs, labels)
            results.append((total, terms, torch.autograd.grad(total, leaves, materialize_grads=True)))
            loss.on_epoch_end()
        assert_close(results[1], results[0], rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(("name", "task"), MODELS)
def test_static_loss_matches_stock_values_and_gradients(create_inputs, name, task):
    assert_equal_to_stock(*create_inputs(name, task, degrees=20.0))


@pytest.mark.parametrize(("name", "task"), [MODELS[2], MODELS[4], MODELS[6], MODELS[8]])
def test_static_loss_matches_stock_without_objects(create_inputs, name, task):
    initial, batch = create_inputs(name, task)
    for key in batch.keys() & {"batch_idx", "cls", "bboxes", "keypoints"}:
        batch[key] = batch[key][:0]
    assert_equal_to_stock(initial, batch)


def test_static_loss_keeps_every_object_of_a_crowded_batch_in_chunks(create_inputs, monkeypatch):
    monkeypatch.setattr(assignment, "MAX_CHUNK_ELEMENTS", 10_000)
    initial, batch = create_inputs("yolov8n", "detect", batch_size=16, mixup=1.0)
    initial.model.class_weights = torch.tensor([0.5, 2.0])
    remove_detection_heads(initial.model, ("P3",))
    assert len(batch["cls"]) > MIN_OBJECT_CAPACITY
    assert_equal_to_stock(initial, batch)


@pytest.mark.parametrize("args", [{"overlap_mask": False}, {"mask_ratio": 2}])
def test_static_loss_follows_the_mask_settings(create_inputs, args):
    assert_equal_to_stock(*create_inputs("yolo26n-seg", "segment", **args))


def test_static_loss_rejects_a_custom_criterion(build_stock_model):
    initial = build_stock_model("yolov8n")
    custom_loss = type("CustomLoss", (type(TaskLoss(initial.model, initial.args)._criterion),), {})
    initial.model.init_criterion = lambda: custom_loss(initial.model)
    with pytest.raises(UnsupportedLossError, match="CustomLoss"):
        StaticLoss(initial.model, initial.args)
