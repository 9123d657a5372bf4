import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import slimsweep
from slimcore.config.stage_settings import PruneSettings
from slimcore.data.reader import read_dataset
from slimcore.errors import SlimError
from slimcore.pruning.cost_models import count_flops
from slimcore.pruning.graph.dependency_graph import PruningPlan
from slimcore.pruning.importance.fisher import FisherImportance, compute_fisher_importance
from slimcore.pruning.pruner import PruningContext, analyze_prunable_channels, prune_model
from slimcore.pruning.selection.greedy import select_greedy_plan
from slimcore.pruning.transforms.linear_approximation import fold_linear_approximation
from slimcore.pruning.transforms.removal import remove_blocks
from slimcore.results import LayerLatencyModel
from slimcore.yolo.checkpoint import compute_weights_digest
from slimcore.yolo.export import count_gflops, export_onnx
from slimcore.yolo.images import iterate_unaugmented_batches
from slimcore.yolo.validation import evaluate_accuracy

LATENCY_MODEL = LayerLatencyModel(block=16, rates=(1e-3, 1e-8, 3e-8, 1e-8, 1e-7), error=0)
FISHER_SETTINGS = {"criterion": "fisher", "mode": "combined"}


def compute_importance(checkpoint, dataset, cpu):
    graph, prunable = analyze_prunable_channels(checkpoint.model, PruneSettings(**FISHER_SETTINGS))
    batches = iterate_unaugmented_batches(checkpoint.args, dataset, dataset.splits["train"][:16], cpu.device)
    return graph, compute_fisher_importance(
        checkpoint, graph, prunable.skippable_blocks, batches, cpu.device, torch.float32
    )


def select_plan(checkpoint, remaining_fraction, create_scores):
    settings = PruneSettings()
    graph, prunable = analyze_prunable_channels(checkpoint.model, settings)
    values = create_scores(graph)
    min_cost = remaining_fraction * count_flops(graph, PruningPlan(graph.create_full_mask()))
    limits = {
        "target_cost": min_cost,
        "min_cost": min_cost,
        "min_channel_counts": dict.fromkeys(prunable.groups, 1),
    }
    return graph, select_greedy_plan(
        graph, prunable, FisherImportance(values, {}, {}), settings.align, count_flops, **limits
    )


def test_unread_channel_has_zero_importance_regardless_of_gamma(trained_model_and_dataset, cpu):
    checkpoint, dataset = trained_model_and_dataset
    checkpoint.model.model[0].bn.weight.data[3] = 5
    checkpoint.model.model[1].conv.weight.data[:, 3] = 0
    digest = compute_weights_digest(checkpoint.model)
    graph, fisher = compute_importance(checkpoint, dataset, cpu)
    first_layer_scores = fisher.channels[graph.layers[0].outputs]
    assert first_layer_scores[3] == 0 < np.delete(first_layer_scores, 3).min()
    assert compute_weights_digest(checkpoint.model) == digest


def test_linear_block_is_folded_into_its_consumer(trained_model_and_dataset, cpu, compute_outputs):
    checkpoint, dataset = trained_model_and_dataset
    layer = checkpoint.model.model[-1].cv3[0][1]
    width = layer.conv.in_channels
    layer.conv, layer.bn, layer.act = nn.Conv2d(width, width, 1), nn.Identity(), nn.Identity()
    graph, _ = analyze_prunable_channels(checkpoint.model, PruneSettings(**FISHER_SETTINGS))
    block = next(b for b in graph.blocks if checkpoint.model.get_submodule(b.name) is layer)
    nn.init.orthogonal_(layer.conv.weight.data)
    batches = iterate_unaugmented_batches(checkpoint.args, dataset, dataset.splits["train"][:32], cpu.device)
    fitted = compute_fisher_importance(
        checkpoint, graph, [block], batches, cpu.device, torch.float32
    ).linear_approximations[block]
    exact = torch.cat([layer.conv.weight.flatten(1), layer.conv.bias[:, None]], 1).detach()
    assert torch.cosine_similarity(fitted.flatten(), exact.flatten(), 0) > 0.8
    before = compute_outputs(checkpoint.model)
    fold_linear_approximation(checkpoint.model, graph, block, exact, checkpoint.imgsz)
    remove_blocks(checkpoint.model, (block,))
    assert_close(compute_outputs(checkpoint.model), before, atol=1e-4, rtol=1e-4)


def test_layer_that_feeds_an_addition_is_not_skippable(build_stock_model):
    _, prunable = analyze_prunable_channels(
        build_stock_model("yolov8n").model, PruneSettings(**FISHER_SETTINGS)
    )
    block_names = {block.name for block in prunable.skippable_blocks}
    assert {"model.2", "model.2.m.0", "model.22.cv2.0.1"} <= block_names
    assert not {"model.1", "model.2.m.0.cv1", "model.2.m.0.cv2", "model.22.cv2.0.2"} & block_names


def test_equal_importance_removes_the_most_expensive_channels(build_stock_model):
    graph, plan = select_plan(
        build_stock_model("yolov8n"), 0.9, create_scores=lambda graph: np.ones(graph.id_count)
    )
    remaining_fractions = {layer.label: plan.keep_mask[layer.outputs].mean() for layer in graph.layers}
    assert remaining_fractions["model.15.cv2"] < 1 == remaining_fractions["model.7"]
    assert count_flops(graph, plan) / count_flops(
        graph, PruningPlan(graph.create_full_mask())
    ) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("align", [1, 8])
def test_pruned_widths_are_multiples_of_the_channel_block_size(trained_model_and_dataset, cpu, align):
    checkpoint, dataset = trained_model_and_dataset
    settings = PruneSettings(ratio=0.95, measure="latency", criterion="fisher", align=align)
    _, report = prune_model(
        checkpoint, settings, PruningContext(dataset=dataset, latency_model=LATENCY_MODEL, hardware=cpu)
    )
    assert {layer.after % 16 for layer in report.layers if layer.after < layer.before} == {0}


def test_fisher_is_more_accurate_than_gamma_without_sparse_training(trained_model_and_dataset, cpu):
    checkpoint, dataset = trained_model_and_dataset
    context = PruningContext(dataset=dataset, hardware=cpu)
    fisher, gamma = (
        evaluate_accuracy(
            prune_model(checkpoint, PruneSettings(ratio=0.6, align=4, **overrides), context)[0],
            dataset,
            "val",
            cpu,
        ).map50
        for overrides in (FISHER_SETTINGS, {})
    )
    assert fisher > gamma


def test_report_accumulates_all_pruning_steps(trained_model_and_dataset, cpu):
    checkpoint, dataset = trained_model_and_dataset
    settings = PruneSettings(ratio=0.8, align=4, layer_cap=0.75, **FISHER_SETTINGS)
    pruned, report = prune_model(checkpoint, settings, PruningContext(dataset=dataset, hardware=cpu))
    assert all(0.75 <= (1 - b) / (1 - a) < 1 for a, b in itertools.pairwise(report.steps))
    remaining_fraction = count_gflops(pruned.model, 64) / count_gflops(checkpoint.model, 64)
    assert 0.75 < report.ratio_reached == pytest.approx(1 - remaining_fraction, abs=0.005)
    assert report.ratio_reached <= report.ratio == 0.8
    conv_widths = [
        module.out_channels
        for name, module in pruned.model.named_modules()
        if isinstance(module, nn.Conv2d) and "dfl" not in name
    ]
    assert sorted(layer.after for layer in report.layers if layer.after) == sorted(conv_widths)
    removed_prefixes = tuple(f"{name}." for name in report.removed_blocks)
    assert all(
        f"{item.name}.".startswith(removed_prefixes) if not item.after else item.after >= item.before / 4
        for item in report.layers
    )


@pytest.mark.parametrize(
    "name", ["yolov3-tiny", "yolov9t", "yolo11n-seg", "yolo12n-obb", "yolo26n-pose", "yolov8n-cls"]
)
def test_each_model_family_runs_and_exports_at_a_high_ratio(
    name, build_stock_model, get_dataset_path, compute_outputs, cpu, tmp_path, monkeypatch
):
    monkeypatch.setattr("slimcore.pruning.fisher_criterion.FISHER_IMAGE_COUNT", 8)
    monkeypatch.setattr("slimcore.pruning.pruner.STEP_FRACTION", 0.6)
    monkeypatch.setattr("slimcore.pruning.pruner.MAX_STEP_FRACTION", 0.7)
    checkpoint = build_stock_model(name)
    dataset = read_dataset(get_dataset_path(checkpoint.task), checkpoint.dataset_requirements)
    settings = PruneSettings(ratio=0.97, measure="latency", align=16, **FISHER_SETTINGS)
    pruned, report = prune_model(
        checkpoint, settings, PruningContext(dataset=dataset, latency_model=LATENCY_MODEL, hardware=cpu)
    )
    assert 0.6 < report.ratio_reached <= 0.97
    assert [item.shape for item in compute_outputs(pruned.model)] == [
        item.shape for item in compute_outputs(checkpoint.model)
    ]
    assert all(item.isfinite().all() for item in compute_outputs(pruned.model))
    export_onnx(copy.deepcopy(pruned.model), tmp_path / "model.onnx", 64)


def test_exempt_block_is_kept_when_its_predecessor_is_removed(build_stock_model):
    checkpoint = build_stock_model("yolov8n")
    checkpoint.model.model[4].m[0].cv1.bn.weight.data.zero_()
    _, report = prune_model(checkpoint, PruneSettings(ratio=0.8, mode="combined", exempt=("model.4.m.1",)))
    assert "model.4.m.0" in report.removed_blocks
    assert {item.after for item in report.layers if item.name.startswith("model.4.m.1")} == {32}


def test_fisher_requires_a_dataset(trained_checkpoint_path, tmp_path):
    with pytest.raises(SlimError, match=r"fisher.*--data"):
        slimsweep.prune(trained_checkpoint_path, tmp_path / "p.pt", criterion="fisher")
