"""A validator's NMS, without the candidates that cannot be among its detections."""

from typing import Any

CANDIDATES_PER_DETECTION = 8
"""The first pass keeps this many candidates for each of the validator's `max_det` detections."""


def suppress_candidates(validator: Any, decoded: Any) -> Any:
    """Return what `validator.postprocess` returns for the network's outputs `decoded`.

    NMS takes quadratic time, and with many classes an image has up to 30,000 candidates. A box is suppressed
    only by one with a higher score, so the top candidates suffice if `max_det` of them remain. Rotated
    boxes with equal scores may be in another order, which stock NMS leaves unspecified.
    """
    boxes, *prototypes = decoded if isinstance(decoded, tuple) else (decoded,)
    class_rows, max_detections = slice(4, 4 + validator.nc), validator.args.max_det
    scores = boxes[:, class_rows].flatten(1)
    candidate_counts = (scores > validator.args.conf).sum(1).tolist()
    max_candidates = CANDIDATES_PER_DETECTION * max_detections
    while max_candidates < max(candidate_counts):
        min_scores = scores.topk(max_candidates).values[:, -1, None, None]
        top_boxes = boxes.clone()
        top_boxes[:, class_rows].masked_fill_(boxes[:, class_rows] < min_scores, 0)
        detections = validator.postprocess(((top_boxes, *prototypes) if prototypes else top_boxes, None))
        if all(
            count <= max_candidates or len(image["conf"]) == max_detections
            for count, image in zip(candidate_counts, detections, strict=True)
        ):
            return detections
        max_candidates *= 4
    return validator.postprocess((decoded, None))
