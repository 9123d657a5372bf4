import torch
from torch import nn

from slimcore.yolo.checkpoint import compute_weights_digest
from slimcore.yolo.memory_format import select_memory_format
from slimcore.yolo.validation import evaluate_accuracy


class GroupView(nn.Module):
    def forward(self, x):
        return x.view(len(x) * 4, -1, *x.shape[2:]).view(x.shape)


def test_selection_changes_neither_the_model_nor_the_random_state(build_stock_model):
    model = build_stock_model("yolo11n").model.train()
    digest, random_state = compute_weights_digest(model), torch.get_rng_state()
    assert select_memory_format(model) == torch.channels_last
    assert compute_weights_digest(model) == digest
    assert torch.equal(torch.get_rng_state(), random_state)


def test_model_that_calls_view_is_scored_in_contiguous_format(trained_model_and_dataset, cpu):
    original, dataset = trained_model_and_dataset
    expected = evaluate_accuracy(original, dataset, "val", cpu).map50
    original.model.model[1].act = nn.Sequential(original.model.model[1].act, GroupView())
    assert select_memory_format(original.model) == torch.contiguous_format
    assert abs(evaluate_accuracy(original, dataset, "val", cpu).map50 - expected) < 1e-3
