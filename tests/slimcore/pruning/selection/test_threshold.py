import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from slimcore.config.stage_settings import PruneSettings
from slimcore.errors import SlimError
from slimcore.pruning.importance.criteria import ChannelImportance, create_gamma_weight_margins
from slimcore.pruning.pruner import analyze_prunable_channels, prune_model
from slimcore.yolo.checkpoint import compute_weights_digest


@pytest.fixture
def uniform_checkpoint(build_stock_model):
    """YOLOv8n with every γ at 1."""
    checkpoint = build_stock_model("yolov8n")
    for norm in checkpoint.model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data.fill_(1)
    return checkpoint


def prune_channel_count(checkpoint, count, **overrides):
    """Prune by a number of BatchNorm channels."""
    channel_count = analyze_prunable_channels(checkpoint.model, PruneSettings(**overrides))[1].channel_count
    return prune_model(
        checkpoint, PruneSettings(ratio=count / channel_count, measure="channels", **overrides)
    )


def get_changed_widths(report):
    return {layer.name: layer.after for layer in report.layers if layer.after != layer.before}


def test_smallest_gammas_are_removed_across_layers(uniform_checkpoint):
    uniform_checkpoint.model.model[1].bn.weight.data[[3, 9]] = torch.tensor([0.1, -0.2])
    uniform_checkpoint.model.model[5].bn.weight.data[[0, 7]] = torch.tensor([0.15, -0.9])
    pruned, report = prune_channel_count(uniform_checkpoint, 3, align=1)
    assert get_changed_widths(report) == {"model.1": 30, "model.5": 127}
    assert pruned.model.model[5].bn.weight.min() == pytest.approx(-0.9)


def test_coupled_channels_are_scored_by_their_largest_gamma(uniform_checkpoint):
    block = uniform_checkpoint.model.model[2]
    block.cv1.bn.weight.data[[0, 1, 16, 17]] = 0
    block.m[0].cv2.bn.weight.data[1] = 0
    pruned, report = prune_channel_count(uniform_checkpoint, 3, align=1)
    assert get_changed_widths(report) == {"model.2.cv1": 30, "model.2.m.0.cv2": 15}
    assert pruned.model.model[2].cv1.bn.weight[15] == 0
    assert pruned.model.model[2].m[0].cv2.bn.weight.min() == 1


def test_rounding_up_restores_channels_by_importance(uniform_checkpoint):
    uniform_checkpoint.model.model[3].bn.weight.data[:11] = torch.linspace(0.11, 0.01, 11)
    pruned, report = prune_channel_count(uniform_checkpoint, 11, align=8)
    assert get_changed_widths(report) == {"model.3": 56}
    assert_close(pruned.model.model[3].bn.weight[:3], torch.tensor([0.11, 0.10, 0.09]))


@pytest.mark.parametrize(("rounding", "expected_layer"), [("up", "model.5"), ("nearest", "model.3")])
def test_nearest_rounding_takes_the_boundary_nearest_the_threshold(
    uniform_checkpoint, rounding, expected_layer
):
    # `up` needs all four scores below the threshold, which holds first in model.5. `nearest` does not.
    uniform_checkpoint.model.model[3].bn.weight.data[:4] = torch.tensor([0.01, 0.02, 0.03, 0.5])
    uniform_checkpoint.model.model[5].bn.weight.data[:4] = torch.tensor([0.40, 0.41, 0.42, 0.43])
    assert list(
        get_changed_widths(prune_channel_count(uniform_checkpoint, 4, align=4, rounding=rounding)[1])
    ) == [expected_layer]


def test_safe_limit_is_the_highest_threshold_that_empties_no_layer(uniform_checkpoint):
    uniform_checkpoint.model.model[1].bn.weight.data = torch.linspace(0.001, 0.032, 32)
    uniform_checkpoint.model.model[3].bn.weight.data[:5] = 0.02
    channel_count = analyze_prunable_channels(uniform_checkpoint.model, PruneSettings())[1].channel_count
    _, report = prune_model(uniform_checkpoint, PruneSettings(ratio=0.5, measure="channels", align=1))
    assert report.safe_gamma == pytest.approx(0.032)
    assert report.safe_ratio == pytest.approx((31 + 5) / channel_count)
    assert get_changed_widths(report)["model.1"] == 1


def test_layer_cap_bounds_the_channels_removed_per_layer(uniform_checkpoint):
    uniform_checkpoint.model.model[7].bn.weight.data *= 1e-6
    _, report = prune_model(
        uniform_checkpoint, PruneSettings(ratio=0.6, measure="channels", align=1, layer_cap=0.9)
    )
    assert get_changed_widths(report)["model.7"] == 26
    assert report.ratio_reached == pytest.approx(0.6, abs=0.002)


def test_equal_gammas_are_pruned_deterministically_and_uniformly(uniform_checkpoint):
    (first, report), (second, _) = (
        prune_model(uniform_checkpoint, PruneSettings(measure="channels", align=1)) for _ in range(2)
    )
    assert compute_weights_digest(first.model) == compute_weights_digest(second.model)
    assert all(
        0.4 < layer.after / layer.before < 0.6
        for layer in report.layers
        if layer.name in get_changed_widths(report)
    )


@pytest.mark.parametrize("mode", ["channels", "combined", "layers"])
@pytest.mark.parametrize("rounding", ["up", "nearest"])
def test_ratio_zero_changes_nothing(build_stock_model, mode, rounding):
    checkpoint = build_stock_model("yolov8n")
    checkpoint.model.model[1].bn.weight.data.zero_()
    pruned, report = prune_model(checkpoint, PruneSettings(ratio=0, mode=mode, rounding=rounding))
    assert compute_weights_digest(pruned.model) == compute_weights_digest(checkpoint.model)
    assert report.ratio_reached == 0


def test_unreachable_ratio_empties_no_layer_and_reports_the_actual_ratio(build_stock_model, compute_outputs):
    pruned, report = prune_model(build_stock_model("yolov8n"), PruneSettings(ratio=0.99, align=16))
    assert set(get_changed_widths(report).values()) == {16, 32}
    assert 0.8 < report.ratio_reached < 0.95
    assert all(tensor.isfinite().all() for tensor in compute_outputs(pruned.model))


def test_head_is_pruned_unless_keep_head_is_set(build_stock_model):
    def list_pruned_branches(**overrides):
        names = get_changed_widths(
            prune_model(build_stock_model("yolov8n-obb"), PruneSettings(ratio=0.8, **overrides))[1]
        )
        return {name.split(".")[2] for name in names if name.startswith("model.22.")}

    assert list_pruned_branches() == {"cv2", "cv3", "cv4"}
    assert list_pruned_branches(keep_head=True) == set()


def test_exempt_layers_are_not_pruned_or_penalized(build_stock_model):
    checkpoint = build_stock_model("yolov8n")
    settings = PruneSettings(ratio=0.7, mode="combined", exempt=("model.1", "model.6.m.*"))
    exempt_prefixes = ("model.1.", "model.6.m.")
    names = [f"{name}." for name in get_changed_widths(prune_model(checkpoint, settings)[1])]
    assert "model.12.cv1." in names
    assert not [
        name
        for name in (*names, *analyze_prunable_channels(checkpoint.model, settings)[1].channels)
        if name.startswith(exempt_prefixes)
    ]


def test_unmatched_exempt_pattern_is_rejected(build_stock_model):
    with pytest.raises(SlimError, match=r"modle\.1.* matches no layer"):
        prune_model(build_stock_model("yolov8n"), PruneSettings(exempt=("modle.1",)))


def test_no_shortcuts_mode_keeps_residual_channels(build_stock_model):
    names = get_changed_widths(
        prune_model(build_stock_model("yolov3"), PruneSettings(ratio=0.5, mode="no_shortcuts"))[1]
    )
    assert {"model.6.0.cv1", "model.11.cv2"} <= names.keys()
    assert not {"model.5", "model.6.0.cv2"} & names.keys()


def test_layer_mode_removes_only_layers_and_combined_mode_both(build_stock_model):
    checkpoint = build_stock_model("yolov8s")
    checkpoint.model.model[4].m[1].cv1.bn.weight.data[:40] = 0
    layers_report, combined_report = (
        prune_model(checkpoint, PruneSettings(ratio=0.1, mode=mode))[1] for mode in ("layers", "combined")
    )
    assert set(get_changed_widths(layers_report).values()) == {0}
    assert "model.4.m.1" in layers_report.removed_blocks
    assert "model.4.m.1" in combined_report.removed_blocks
    assert any(get_changed_widths(combined_report).values())


@pytest.mark.parametrize(("threshold", "removed"), [(0.6, ("model.4.m.1",)), (0.7, ())])
def test_block_is_removed_above_layer_threshold(uniform_checkpoint, threshold, removed):
    uniform_checkpoint.model.model[4].m[1].cv1.bn.weight.data[:20] = 0
    uniform_checkpoint.model.model[7].bn.weight.data[:200] = 0.1
    assert (
        prune_channel_count(uniform_checkpoint, 100, mode="combined", layer_threshold=threshold)[
            1
        ].removed_blocks
        == removed
    )


def test_layer_mode_rejects_a_model_without_blocks(build_stock_model):
    with pytest.raises(SlimError, match="no removable block"):
        prune_model(build_stock_model("yolov3-tiny"), PruneSettings(mode="layers"))


@pytest.mark.parametrize("quantile", [0.2, 0.5, 0.9])
def test_gamma_weights_selects_the_smallest_filters_among_the_smallest_gammas(quantile):
    generator = np.random.default_rng(0)
    channels = ChannelImportance(generator.random(1000), generator.random(1000))
    first = np.argsort(channels.gamma)[: round(1000 * quantile)]
    expected = first[np.argsort(channels.weights[first])[: round(1000 * quantile * quantile)]]
    assert set(np.flatnonzero(create_gamma_weight_margins(channels, quantile)(channels) < 0)) == set(expected)
