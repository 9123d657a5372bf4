"""Formats frame times and sustained latency for the terminal."""

from typing import TYPE_CHECKING

from rich.table import Table

from slimcore.latency.frame_time import FrameTime
from slimcore.latency.sustained import SustainedLatency
from sweeps.console.tables import build_table

if TYPE_CHECKING:
    from tracking.release_manifest import ReleaseManifest


def format_frame_times(manifest: "ReleaseManifest") -> list[str]:
    """Return the lines with each measured artifact's frame time, or with the reason that it has none."""
    lines = []
    for artifact in manifest.artifacts:
        if artifact.frame_time_error:
            lines.append(f"Frame time of {artifact.name}: not measured. {artifact.frame_time_error}")
        elif artifact.frame_time:
            lines += _format_frame_time(artifact.name, artifact.frame_time, has_baseline=True)
    return lines


def format_frame_budget(name: str, frame_time: FrameTime, *, has_baseline: bool) -> list[str]:
    """Return the lines with one model's frame time, and with the part that a latency limit excludes."""
    height, width = frame_time.frame_shape
    return [
        *_format_frame_time(name, frame_time, has_baseline=has_baseline),
        f"For --max-latency-ms, subtract {frame_time.model.overhead_ms:.2f} ms from your frame budget "
        f"(frame height {height}, width {width}, conf {frame_time.conf:g}).",
    ]


def _format_frame_time(name: str, frame_time: FrameTime, *, has_baseline: bool) -> list[str]:
    stages = frame_time.model
    summary = f"Frame time of {name}: {stages.total_ms:.2f} ms"
    if has_baseline:
        summary += f", base model {frame_time.base.total_ms:.2f} ms"
    if frame_time.speedup is None:
        summary += " (upper bounds)"
    elif has_baseline:
        summary += f" ({frame_time.speedup:.2f}×)"
    return [
        summary,
        f"  preprocessing {stages.preprocess_ms:.2f}, inference {stages.inference_ms:.2f}, "
        f"postprocessing {stages.postprocess_ms:.2f} ms",
    ]


def build_sustained_table(sustained: SustainedLatency) -> Table:
    """Build a table of the median latency in each window."""
    rows = ((f"{window.end_s:.1f}", f"{window.median_ms:.2f}") for window in sustained.windows)
    return build_table(("until, s", "median, ms"), rows, left_aligned_count=0)


def format_sustained_result(sustained: SustainedLatency) -> str:
    """State how the latency changed under continuous load, and whether that indicates throttling."""
    last_window = sustained.windows[-1]
    line = (
        f"After {last_window.end_s:.0f} s of continuous inference: {last_window.median_ms:.3g} ms, "
        f"{sustained.slowdown:.2f}× the initial latency."
    )
    if sustained.is_throttled:
        line += " The target throttles, or has other load. Check its cooling and its power supply."
    return line
