"""Checks that the baseline's val score is high enough to serve as the reference for pruned models."""

import math

from slimcore.image_size import format_image_size
from slimcore.results import METRIC_NAMES
from tracking.records import SweepRecord, TrialRecord

MIN_SCORE = 0.02
"""Default minimum margin over chance level, which is 0 except for classifiers."""
MIN_RECORDED_FRACTION = 0.5
"""Minimum fraction of the checkpoint's recorded score. The margin allows for a harder val split."""
OBB_METRIC_FACTOR = 0.75
"""Ultralytics 8.4.190 matched rotated boxes by ProbIoU. Exact IoU gives about this fraction of that mAP."""


def diagnose_baseline(sweep: SweepRecord, baseline: TrialRecord | None) -> str | None:
    """Check the baseline's val score against the `min_baseline_score` setting or its default.

    Returns:
        An error message with the likely causes, or None if the score is sufficient or not yet measured.
    """
    if baseline is None or baseline.measures is None:
        return None
    score = baseline.measures.val.map50_95
    summary = f"The base model's {METRIC_NAMES[sweep.task]} on val is {score:.3f}"
    if not math.isfinite(score):
        return f"{summary}. Check the checkpoint's weights."
    violation = _describe_violation(sweep, score)
    if violation is None:
        return None
    causes = "; ".join(_list_likely_causes(sweep, baseline))
    accepted_score = math.floor(score * 90) / 100
    return (
        f"{summary}, {violation}, so pruned models cannot be compared with it. Likely causes: {causes}. "
        "Correct the cause and run with another --out. If this score is expected, as on a harder val "
        f"split, run the sweep again with --set min_baseline_score={accepted_score:g}"
    )


def _describe_violation(sweep: SweepRecord, score: float) -> str | None:
    min_score = sweep.settings.get("min_baseline_score")
    if min_score is not None:
        return f"below min_baseline_score={min_score:g}" if score < min_score else None

    class_count = len(sweep.class_names)
    chance_score = 1 / class_count if sweep.task == "classify" and class_count > 1 else 0
    if sweep.recorded_score is not None:
        expected_score = sweep.recorded_score
        if sweep.task == "obb":
            expected_score *= OBB_METRIC_FACTOR
        if score - chance_score < MIN_RECORDED_FRACTION * (expected_score - chance_score):
            return f"far below the {sweep.recorded_score:.3f} that the checkpoint recorded in training"
    if score >= chance_score + MIN_SCORE:
        return None
    if chance_score:
        return f"no better than chance for {class_count} classes"
    return "near zero"


def _list_likely_causes(sweep: SweepRecord, baseline: TrialRecord) -> list[str]:
    imgsz = format_image_size(sweep.imgsz)
    if epochs := baseline.curves.get("base"):
        return [
            f"base.epochs={len(epochs)} is too few to train this architecture",
            f"imgsz={imgsz} is too small for the objects",
            f"the labels of {sweep.data} do not match its images",
        ]
    causes = [
        "the dataset's class ids differ from those that the model was trained with",
        f"{sweep.data} is not this model's dataset",
        "the checkpoint was trained for too few epochs",
    ]
    if sweep.trained_imgsz is None:
        causes.append(f"imgsz={imgsz} differs from the size that the model was trained at")
    elif sweep.trained_imgsz != sweep.imgsz:
        causes.insert(
            0, f"imgsz is {imgsz}, but the model was trained at {format_image_size(sweep.trained_imgsz)}"
        )
    return causes
