import pytest
import torch
from ultralytics.models import yolo
from ultralytics.utils import ops

from slimcore.yolo.suppression import suppress_candidates

CLASS_COUNT, ANCHOR_COUNT, MAX_DETECTIONS = 4, 400, 10
VALIDATORS = {
    "detect": (yolo.detect.DetectionValidator, 0),
    "obb": (yolo.obb.OBBValidator, 1),
    "pose": (yolo.pose.PoseValidator, 6),
    "segment": (yolo.segment.SegmentationValidator, 32),
}


@pytest.mark.parametrize("task", VALIDATORS)
@pytest.mark.parametrize(
    ("spread", "expected_pass_count"), [(64, 1), (0, 4)], ids=["scattered", "coincident"]
)
def test_suppress_candidates_equals_stock_nms(task, spread, expected_pass_count, tmp_path):
    validator_class, extra_count = VALIDATORS[task]
    validator = validator_class(None, tmp_path, {"task": task, "max_det": MAX_DETECTIONS})
    validator.nc, validator.end2end, validator.process = CLASS_COUNT, False, ops.process_mask
    validator.kpt_shape = (2, 3)
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(3, 4 + CLASS_COUNT + extra_count, ANCHOR_COUNT, generator=generator)
    boxes[:, :2] *= spread
    boxes[:, 2:4] = 12
    if task != "obb":
        # An INT8 file's scores have ties. Rotated NMS orders those with an unstable sort.
        boxes[1, 4 : 4 + CLASS_COUNT] = (boxes[1, 4 : 4 + CLASS_COUNT] * 255).round() / 255
    # The last image has fewer candidates than detections.
    boxes[2, 4 : 4 + CLASS_COUNT, 1:] = 0
    decoded = (boxes, torch.randn(3, 32, 16, 16, generator=generator)) if task == "segment" else boxes
    expected = validator.postprocess((decoded, None))

    stock_postprocess, inputs = validator.postprocess, []
    validator.postprocess = lambda outputs: inputs.append(outputs[0]) or stock_postprocess(outputs)
    torch.testing.assert_close(suppress_candidates(validator, decoded), expected, rtol=0, atol=0)
    assert len(inputs) == expected_pass_count
    assert (inputs[-1] is decoded) == (spread == 0)
