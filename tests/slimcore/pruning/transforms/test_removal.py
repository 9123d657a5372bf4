"""Fine-tuning can hide an incorrect removal, so the pruned model is compared directly with a masked one."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from ultralytics.nn.modules import Conv

from slimcore.config.stage_settings import PruneSettings
from slimcore.plugins import CRITERIA
from slimcore.pruning.cost_models import count_flops
from slimcore.pruning.graph.dependency_graph import PruningPlan
from slimcore.pruning.graph.tracer import trace_model
from slimcore.pruning.importance.criteria import rank_channels
from slimcore.pruning.pruner import analyze_prunable_channels, prune_model
from slimcore.pruning.selection.threshold import select_threshold_plan
from slimcore.pruning.transforms.removal import remove_blocks, remove_channels
from slimcore.yolo.export import count_gflops
from slimcore.yolo.validation import evaluate_accuracy

TOLERANCES = {"atol": 1e-4, "rtol": 1e-4}
MODEL_NAMES = [
    *("yolov3", "yolov3-tiny", "yolov3-spp", "yolov5n", "yolov5n-p6", "yolov6n"),
    *(
        f"yolov8n{variant}"
        for variant in ("", "-obb", "-seg", "-pose", "-cls", "-p2", "-p6", "-pose-p6", "-seg-p6")
    ),
    *("yolov8n-ghost", "yolov8n-ghost-p2", "yolov8n-ghost-p6"),
    *("yolov9t", "yolov9m", "yolov9c-seg", "yolov9e", "yolov10n", "yolov10s", "yolov10m"),
    *(
        f"yolo{version}n{variant}"
        for version in (11, 12, 26)
        for variant in ("", "-obb", "-seg", "-pose", "-cls")
    ),
    *("yolo26n-p2", "yolo26n-p6", "yolov8s", "yolo11m", "yolo12l", "yolo26x"),
]


def zero_channels(model, graph, keep_mask):
    for norm in graph.norms:
        for tensor in model.get_submodule(norm.name).parameters():
            tensor.data[torch.from_numpy(~keep_mask[norm.channels])] = 0


def select_plan(model, prune_settings):
    graph, prunable = analyze_prunable_channels(model, prune_settings)
    original_flops = count_flops(graph, PruningPlan(graph.create_full_mask()))
    create_margins = CRITERIA[prune_settings.criterion].create_margins
    min_cost = (1 - prune_settings.ratio) * original_flops
    return graph, select_threshold_plan(
        graph, prunable, rank_channels(model, graph), prune_settings, count_flops, min_cost, create_margins
    )


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_pruned_model_equals_the_masked_model(name, build_stock_model, compute_outputs):
    model = build_stock_model(name).model
    graph, plan = select_plan(model, PruneSettings(ratio=0.5, align=1))
    masked, before = copy.deepcopy(model), compute_outputs(model)
    gflops = count_gflops(model, graph.input_size)
    zero_channels(masked, graph, plan.keep_mask)
    remove_channels(model, graph, plan.keep_mask)
    assert_close(compute_outputs(model), compute_outputs(masked), **TOLERANCES)
    assert not torch.allclose(compute_outputs(model)[0], before[0], atol=0.05)
    # The box decoder's fixed convolution is the only one that the graph leaves out.
    assert count_gflops(model, graph.input_size) == pytest.approx(count_flops(graph, plan) / 1e9, rel=2e-3)
    assert count_gflops(model, graph.input_size) / gflops == pytest.approx(0.5, abs=0.01)


@settings(max_examples=16)
@given(
    name=st.sampled_from(["yolov8n-obb", "yolo11n-seg", "yolov8n-ghost", "yolo26n-pose"]),
    seed=st.integers(0, 2**16),
    ratio=st.floats(0.05, 0.9),
    align=st.sampled_from([1, 4, 8, 16]),
    mode=st.sampled_from(["channels", "no_shortcuts", "combined", "layers"]),
    criterion=st.sampled_from(["gamma", "gamma_weights"]),
    rounding=st.sampled_from(["up", "nearest"]),
)
def test_random_settings_give_an_exact_aligned_model_at_the_requested_ratio(
    build_stock_model, compute_outputs, name, seed, **overrides
):
    checkpoint, prune_settings = build_stock_model(name), PruneSettings(**overrides)
    torch.manual_seed(seed)
    for norm in checkpoint.model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data *= torch.empty_like(norm.weight).uniform_(-1, 1)
    graph, plan = select_plan(checkpoint.model, prune_settings)

    reduced, masked = copy.deepcopy(checkpoint.model), copy.deepcopy(checkpoint.model)
    zero_channels(masked, graph, plan.keep_mask)
    remove_channels(reduced, graph, plan.keep_mask)
    assert_close(compute_outputs(reduced), compute_outputs(masked), **TOLERANCES)

    pruned, report = prune_model(checkpoint, prune_settings)
    before, after = (count_gflops(candidate.model, graph.input_size) for candidate in (checkpoint, pruned))
    assert report.ratio_reached == pytest.approx(1 - after / before, abs=1e-3)
    assert all(x.after % prune_settings.align == 0 or x.after == x.before for x in report.layers)
    assert all(x.after or x.name.startswith(report.removed_blocks) for x in report.layers)
    assert report.ratio_reached <= prune_settings.ratio + 1e-9
    max_ratio = prune_model(checkpoint, prune_settings.model_copy(update={"ratio": 0.999}))[1].ratio_reached
    assert report.ratio_reached >= min(prune_settings.ratio, max_ratio) - compute_max_step_fraction(
        checkpoint.model, prune_settings
    )


def compute_max_step_fraction(model, prune_settings):
    """Return the fraction of FLOPs in the most expensive aligned channel block or removable block."""
    graph, prunable = analyze_prunable_channels(model, prune_settings)
    steps = [PruningPlan(graph.create_full_mask(), (block,)) for block in prunable.blocks]
    for group in prunable.groups:
        steps.append(PruningPlan(graph.create_full_mask()))
        steps[-1].keep_mask[np.concatenate([part[: prune_settings.align] for part in group.parts])] = False
    return 1 - min(count_flops(graph, step) for step in steps) / count_flops(
        graph, PruningPlan(graph.create_full_mask())
    )


def test_c2f_halves_are_pruned_independently(build_stock_model, compute_outputs):
    checkpoint = build_stock_model("yolov8n")
    block = checkpoint.model.model[12]
    for tensor in block.cv1.bn.parameters():
        tensor.data[[*range(0, 32, 2), *range(64 + 40, 64 + 56)]] = 0
    channel_count = analyze_prunable_channels(checkpoint.model, PruneSettings())[1].channel_count
    pruned, _ = prune_model(checkpoint, PruneSettings(ratio=32 / channel_count, measure="channels"))
    assert (block.c, pruned.model.model[12].c) == (64, 48)
    assert_close(compute_outputs(pruned.model), compute_outputs(checkpoint.model), **TOLERANCES)


@pytest.mark.parametrize(
    ("name", "block", "last_layers"),
    [
        ("yolov8n", "model.4.m.0", ["cv2"]),
        ("yolov8n", "model.4.m.1", ["cv2"]),
        ("yolov3", "model.2", ["cv2"]),
        ("yolov3", "model.6.3", ["cv2"]),
        ("yolov5n", "model.4.m.1", ["cv2"]),
        ("yolov9t", "model.4.cv2.0.m.1", ["cv2"]),
        ("yolov10n", "model.22.m.0", ["cv1.4"]),
        ("yolov8n-ghost", "model.4.m.0", ["conv.2.cv1", "conv.2.cv2"]),
        ("yolo11n", "model.6.m.0.m.1", ["cv2"]),
        ("yolo11n", "model.10.m.0", ["attn.proj", "ffn.1"]),
        ("yolo12n", "model.6.m.1.0", ["attn.proj", "mlp.1"]),
    ],
)
@pytest.mark.parametrize("criterion", ["gamma", "gamma_weights"])
def test_removing_a_zeroed_block_preserves_outputs(
    build_stock_model, compute_outputs, name, block, last_layers, criterion
):
    checkpoint = build_stock_model(name)
    for layer in last_layers:
        for tensor in checkpoint.model.get_submodule(f"{block}.{layer}").parameters():
            tensor.data.zero_()
    graph, prunable = analyze_prunable_channels(checkpoint.model, PruneSettings(mode="layers"))
    ratio = (
        sum(len(norm.channels) for norm in graph.norms if norm.name.startswith(f"{block}."))
        / prunable.channel_count
    )
    pruned, report = prune_model(
        checkpoint, PruneSettings(mode="layers", measure="channels", ratio=ratio, criterion=criterion)
    )
    assert report.removed_blocks == (block,)
    assert_close(compute_outputs(pruned.model), compute_outputs(checkpoint.model), **TOLERANCES)


@pytest.mark.parametrize("name", ["yolov8s", "yolov10m", "yolo26n"])
def test_removed_blocks_act_as_identities_with_or_without_a_shortcut(
    build_stock_model, compute_outputs, name
):
    model = build_stock_model(name).model
    expected, removed = (
        copy.deepcopy(model),
        [block for block in trace_model(model).blocks if block.is_bottleneck][1:],
    )
    for block in removed:
        expected.get_submodule(block.name).forward = lambda x: x
    remove_blocks(model, removed)
    assert_close(compute_outputs(model), compute_outputs(expected), **TOLERANCES)


def test_removing_attention_unpins_its_channels(build_stock_model):
    checkpoint = build_stock_model("yolo11n")
    checkpoint.model.model[10].m[0].ffn[0].bn.weight.data.zero_()
    checkpoint.model.model[10].cv1.bn.weight.data[::2] = 0
    assert prune_model(checkpoint, PruneSettings(ratio=0.1))[0].model.model[10].c == 128
    assert prune_model(checkpoint, PruneSettings(ratio=0.1, mode="combined"))[0].model.model[10].c <= 64


def test_constant_channel_is_folded_exactly_into_a_pointwise_layer(build_stock_model, compute_outputs):
    checkpoint = build_stock_model("yolov8n")
    norm = checkpoint.model.model[9].cv1.bn
    norm.weight.data[:64], norm.bias.data[:64] = 0, 3.0
    channel_count = analyze_prunable_channels(checkpoint.model, PruneSettings())[1].channel_count
    pruned, _ = prune_model(checkpoint, PruneSettings(ratio=64 / channel_count, measure="channels"))
    assert pruned.model.model[9].cv1.conv.out_channels == 64
    assert_close(compute_outputs(pruned.model), compute_outputs(checkpoint.model), **TOLERANCES)


def test_bias_folding_preserves_more_map_than_masking(trained_model_and_dataset, cpu):
    from slimcore import api, stages
    from slimcore.config.stage_settings import FitSettings, TrainSettings

    checkpoint, dataset = trained_model_and_dataset
    graph = trace_model(checkpoint.model)
    keep_mask = graph.create_full_mask()
    for group in graph.groups:
        keep_mask[np.concatenate([part[::4] for part in group.parts])] = False

    def set_constant_channels(model):
        for norm in graph.norms:
            module, constant_mask = (
                model.get_submodule(norm.name),
                torch.from_numpy(~keep_mask[norm.channels]),
            )
            module.weight.data[constant_mask], module.bias.data[constant_mask] = 0, 1.0

    # The network learns to rely on the constant channels, which are reset after each run.
    set_constant_channels(checkpoint.model)
    constant = checkpoint
    for _ in range(3):
        constant = api.run_training(
            stages.train_from_scratch(constant, dataset, FitSettings(epochs=6), TrainSettings(), cpu)
        )
        set_constant_channels(constant.model)
    pruned, _ = prune_model(constant, PruneSettings(ratio=0.25, measure="channels", align=1))
    before, after = (
        evaluate_accuracy(candidate, dataset, "val", cpu).map50_95 for candidate in (constant, pruned)
    )
    zero_channels(constant.model, graph, keep_mask)
    assert before > 0.5
    masked = evaluate_accuracy(constant, dataset, "val", cpu).map50_95
    assert before - masked > 0.15
    assert before - after < (before - masked) / 3


class Shuffle(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = Conv(width, width), Conv(width, width)

    def forward(self, x):
        return self.second(self.first(x).flip(1)).roll(1, 1)


def test_unsupported_module_is_pinned_and_reported(build_stock_model, compute_outputs):
    checkpoint = build_stock_model("yolov8n")
    custom = Shuffle(64).eval()
    custom.i, custom.f = 4, -1
    checkpoint.model.model[4] = custom
    graph, plan = select_plan(checkpoint.model, PruneSettings(ratio=0.8))
    zero_channels(checkpoint.model, graph, plan.keep_mask)
    pruned, report = prune_model(checkpoint, PruneSettings(ratio=0.8))
    assert report.whole_blocks == ("model.4",)
    assert all(x.after == x.before for x in report.layers if x.name.startswith(("model.3", "model.4.")))
    assert_close(compute_outputs(pruned.model), compute_outputs(checkpoint.model), **TOLERANCES)


@pytest.mark.parametrize("name", ["yolov8n-obb", "yolo11n", "yolov9t", "yolov8n-ghost"])
def test_pruned_model_can_be_pruned_again(build_stock_model, compute_outputs, name):
    pruned_once, _ = prune_model(build_stock_model(name), PruneSettings(ratio=0.4, mode="combined", align=4))
    graph, plan = select_plan(pruned_once.model, PruneSettings(ratio=0.5, align=1))
    zero_channels(pruned_once.model, graph, plan.keep_mask)
    pruned_twice, report = prune_model(pruned_once, PruneSettings(ratio=0.5, align=1))
    assert report.ratio_reached == pytest.approx(0.5, abs=0.01)
    assert_close(compute_outputs(pruned_twice.model), compute_outputs(pruned_once.model), **TOLERANCES)
