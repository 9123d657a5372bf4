"""Profiles: the structural changes that each NPU toolchain does not accept."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from slimcore.config.base import Settings
from slimcore.results import PruneReport

ProfileName = Literal["none", "rknn", "hailo", "imx500", "coral"]
STANDARD_STRIDES = (8, 16, 32)


class ProfileSettings(Settings):
    """The `--profile` flag of `prune`."""

    profile: ProfileName = "none"
    """An NPU toolchain. A setting that would give a model that it does not accept is an error."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The constraints of one toolchain."""

    name: ProfileName
    requirement: str
    """What the toolchain requires, as a clause for messages."""
    allowed_values: dict[str, tuple[str, ...]]
    """By setting of `prune`, the values that it may have. The first is a sweep's default."""

    def describe_conflict(self, setting: str, values: Iterable[object]) -> str | None:
        """Return an error message for the first of `values` that `setting` must not have, or None."""
        if setting not in self.allowed_values:
            return None
        for value in values:
            if value not in self.allowed_values[setting]:
                choices = " or ".join(f"`{choice}`" for choice in self.allowed_values[setting])
                return (
                    f"`{setting}: {value}` contradicts `profile: {self.name}`, because {self.requirement}. "
                    f"Set `{setting}` to {choices}, or remove the profile."
                )
        return None

    def describe_violation(self, report: PruneReport | None) -> str | None:
        """Describe what pruning removed that the toolchain requires, or return None.

        It reads what was removed and not the settings, since `levels: stage` may remove nothing.
        """
        if report is None:
            return None
        removed_parts = []
        if "levels" in self.allowed_values and report.levels and report.levels.removed:
            removed_parts.append(f"the detection levels {', '.join(report.levels.removed)}")
        if "mode" in self.allowed_values and report.removed_blocks:
            removed_parts.append(f"the blocks {', '.join(report.removed_blocks)}")
        if not removed_parts:
            return None
        return f"Pruning removed {' and '.join(removed_parts)}, but {self.requirement}."


_ALL_LEVELS: dict[str, tuple[str, ...]] = {"levels": ("keep",)}
PROFILES: dict[str, Profile] = {
    profile.name: profile
    for profile in (
        Profile(name="none", requirement="", allowed_values={}),
        Profile(
            name="rknn",
            requirement="rknn_model_zoo's decoders require three detection levels",
            allowed_values=_ALL_LEVELS,
        ),
        Profile(
            name="hailo",
            requirement="the Hailo Model Zoo's NMS configuration requires three detection levels",
            allowed_values=_ALL_LEVELS,
        ),
        Profile(
            name="imx500",
            requirement="Ultralytics' IMX500 export requires the module count of YOLOv8n or YOLO11n",
            allowed_values=_ALL_LEVELS | {"mode": ("channels", "no_shortcuts")},
        ),
        Profile(
            name="coral",
            requirement="Frigate's Coral detector requires the strides 8, 16 and 32",
            allowed_values=_ALL_LEVELS,
        ),
    )
}
