"""The agent's preprocessing and NMS, against those of Ultralytics."""

import sys

import cv2
import numpy as np
import pytest
import torch
from ultralytics.data.augment import LetterBox
from ultralytics.utils.metrics import batch_probiou
from ultralytics.utils.nms import non_max_suppression

from slimcore.latency.agent import frames as frames_module
from slimcore.latency.agent.frames import FrameBenchmark, FrameSample, FrameSettings
from slimcore.latency.agent.nms import _compute_probiou, _convert_to_gaussians, select_detections
from slimcore.latency.agent.preprocessing import FramePreprocessor, resize_nearest
from slimcore.latency.frame_time import FrameStages, compute_frame_speedup


def create_frame(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("frame_shape", [(90, 160, 3), (161, 47, 3), (20, 30, 1), (32, 64, 3), (50, 50, 5)])
@pytest.mark.parametrize("input_size", [(64, 64), (32, 64)])
def test_letterbox_matches_ultralytics(frame_shape, input_size):
    frame = create_frame(*frame_shape)
    expected = LetterBox(input_size)(image=frame).reshape(*input_size, -1).transpose(2, 0, 1) / 255
    if frame_shape[2] == 3:
        expected = expected[::-1]
    actual = FramePreprocessor("detect").create_input(frame, (1, frame_shape[2], *input_size))
    assert (actual.dtype, actual.flags.c_contiguous) == (np.float32, True)
    np.testing.assert_allclose(actual[0], expected, atol=1e-6)


def test_classifier_input_is_a_center_crop_or_the_stretched_frame():
    frame = np.zeros((40, 120, 3), np.uint8)
    frame[:, 40:80] = 255
    preprocessor = FramePreprocessor("classify")
    assert preprocessor.create_input(frame, (1, 3, 20, 20)).mean() == pytest.approx(1)
    assert preprocessor.create_input(frame, (1, 3, 20, 30)).mean() == pytest.approx(1 / 3)


def test_frames_are_resized_without_opencv(monkeypatch):
    frame = create_frame(90, 150, 3)
    expected = cv2.resize(frame, (50, 30), interpolation=cv2.INTER_NEAREST_EXACT)
    np.testing.assert_array_equal(resize_nearest(frame, (50, 30)), expected)
    monkeypatch.setitem(sys.modules, "cv2", None)
    preprocessor = FramePreprocessor("detect")
    assert preprocessor.resize_method.startswith("NumPy")
    actual = preprocessor.create_input(frame, (1, 3, 30, 50))[0, ::-1].transpose(1, 2, 0)
    np.testing.assert_allclose(actual * 255, expected, atol=1e-3)


def create_output(extra_count, anchor_count=400):
    """Overlapping boxes of three classes."""
    generator = np.random.default_rng(1)
    rows = [
        generator.uniform(0, 100, (2, anchor_count)),
        generator.uniform(10, 50, (2, anchor_count)),
        generator.uniform(0, 1, (3, anchor_count)) ** 4,
        generator.uniform(0, 3, (extra_count, anchor_count)),
    ]
    return np.concatenate(rows).astype(np.float32)


@pytest.mark.parametrize(("conf", "max_detections"), [(0.25, 1000), (0.25, 7), (1.0, 1000)])
@pytest.mark.parametrize("extra_count", [0, 9])
def test_nms_matches_ultralytics(conf, max_detections, extra_count):
    output = create_output(extra_count)
    _, [expected] = non_max_suppression(
        torch.from_numpy(output)[None], conf, 0.5, nc=3, max_det=max_detections, return_idxs=True
    )
    actual = select_detections(output, 3, conf, 0.5, max_detections, is_rotated=False)
    assert actual.tolist() == expected.tolist()


def test_rotated_nms_compares_boxes_by_probiou():
    output = create_output(1)
    boxes = torch.from_numpy(output[[0, 1, 2, 3, -1]].T)
    gaussians = _convert_to_gaussians(output)
    expected = batch_probiou(boxes[:1], boxes[1:])[0]
    np.testing.assert_allclose(_compute_probiou(gaussians[:, 0], gaussians[:, 1:]), expected, atol=1e-3)
    # The second box is nearly the first, and the third crosses it.
    output = np.array([[50, 50, 40, 4, 0.9, 0], [51, 50, 40, 4, 0.8, 0.02], [50, 50, 40, 4, 0.7, 1.5]]).T
    assert select_detections(output, 1, 0.25, 0.5, 10, is_rotated=True).tolist() == [0, 2]


def test_frame_speedup_is_omitted_if_inference_times_vary():
    samples = [FrameSample(1, 2, 0, 0), FrameSample(1, 2, 4, 50)]
    base_samples = [FrameSample(1, 7, 0, 0), FrameSample(1, 7, 4, 50)]
    assert compute_frame_speedup(samples, base_samples) == 2
    disturbed_samples = [samples[0], samples[1]._replace(inference_ms=4)]
    assert compute_frame_speedup(disturbed_samples, base_samples) is None
    assert compute_frame_speedup(samples, disturbed_samples) is None


def test_each_frame_keeps_its_fastest_pass(tmp_path, monkeypatch):
    """The clock advances only in the networks, and the first pass is ten times slower."""
    clock, call_counts = [0.0], {64: 0, 32: 0}
    monkeypatch.setattr(frames_module, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    output = create_output(0)

    def run_network(image):
        side = image.shape[-1]
        call_counts[side] += 1
        clock[0] += side / 1000 * (1 + image.max()) * (10 if call_counts[side] <= 3 else 1) / 10
        return [output.ravel()]

    np.savez(tmp_path / "frames.npz", np.zeros((80, 80, 3), np.uint8), np.full((70, 70, 3), 255, np.uint8))
    settings = FrameSettings(task="detect", class_count=3, conf=0.25, iou=0.5, max_detections=5)
    benchmark = FrameBenchmark(tmp_path / "frames.npz", settings, cv2.getNumThreads())
    samples = benchmark.measure_networks(
        [run_network] * 2, [(1, 3, 64, 64), (1, 3, 32, 32)], [(1, *output.shape)] * 2, min_duration_s=0
    )
    for side, model_samples in zip(call_counts, samples, strict=True):
        stages = FrameStages.from_samples(model_samples)
        assert (stages.total_ms, stages.max_ms) == pytest.approx((0.15 * side, 0.2 * side), rel=1e-4)
        assert (stages.inference_ms, stages.detection_count) == (stages.total_ms, 5)
