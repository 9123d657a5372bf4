"""The options of `release`, other than its limits."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from slimcore.config.base import Settings
from tracking.mlflow_backend.names import validate_model_name


class ReleaseOptions(Settings):
    """Which trial is released, and how it is measured and registered. Each field is a flag."""

    trial: str | None = None
    """Id of the trial to release. Defaults to the one that `pick` selects."""
    allow_base: bool = False
    """Allow the unmodified base model to be released. Without it, that selection is an error."""
    target: str | None = None
    """Target whose latency is used for selection and limits. Defaults to the sweep's first target."""
    finetune_epochs: int | None = Field(None, ge=1)
    """Additional fine-tuning epochs before export. The model is then evaluated again."""
    name: str | None = None
    """Model name in the MLflow registry. Defaults to `tracking.registered_model`, or the sweep's name."""
    alias: str | None = None
    """Registry alias for the new version, such as `production`."""
    data: str | None = None
    """Path of the sweep's dataset if it has moved, or the dataset to evaluate a single checkpoint on."""
    base: str | None = None
    """Base model that a single checkpoint is compared with."""
    unmeasured: bool = False
    """Export only model.pt and model.onnx, unmeasured. Requires neither the dataset nor the target."""
    trust_model: bool = False
    """Allow the checkpoint to execute code when it is loaded. Custom modules require this."""
    tracking_uri: str | None = None
    """MLflow tracking URI. It overrides the sweep's `tracking.uri` and MLFLOW_TRACKING_URI."""

    _validate_name = field_validator("name")(validate_model_name)

    @field_validator("alias")
    @classmethod
    def _validate_alias(cls, alias: str | None) -> str | None:
        if alias is not None and not re.fullmatch(r"(?!(?i:latest|v\d+)$)[\w-]{1,255}", alias):
            raise ValueError(
                "An MLflow alias must have 1 to 255 letters, digits, `_` or `-`, "
                "and must not be `latest` or a version such as `v1`."
            )
        return alias

    @model_validator(mode="after")
    def _reject_unmeasured_finetune(self) -> Self:
        if self.unmeasured and self.finetune_epochs:
            raise ValueError("--finetune-epochs requires the dataset. Remove --unmeasured.")
        return self
