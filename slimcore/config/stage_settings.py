"""The settings of each stage. Flags, validation and the reference page are generated from these classes."""

from typing import Annotated, Literal

from pydantic import Field

from slimcore.config.base import Settings
from slimcore.plugins import CRITERIA, SCHEDULES

TrainingStageName = Literal["base", "sparse", "finetune"]
PruningMode = Literal["channels", "no_shortcuts", "layers", "combined"]


class TrainSettings(Settings):
    """Shared by every stage that trains. Augmentation settings and loss gains come from the checkpoint."""

    batch: int = Field(16, ge=2)
    """Images per forward pass. A sweep on GPUs fits it to their memory, and may raise the default."""
    accumulate: int = Field(1, ge=1)
    """Forward passes per optimizer step."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 where the hardware has it, else float16 on a GPU and float32 on a CPU."""
    cuda_graph: bool = True
    """On a GPU, replay each whole step as a CUDA graph. A model that cannot be captured trains eagerly."""
    augmentation: Literal["auto", "device", "ultralytics"] = "auto"
    """Where images are augmented. `auto` uses the `device` on a GPU, if it supports the task and settings."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the order of images, their augmentation and the search."""


class StageSettings(Settings):
    """The base class of the training stages' settings."""

    epochs: int | None = Field(None, ge=1)
    """The number of epochs. By default it is derived from the dataset's size."""

    def resolve_epochs(self, stage: TrainingStageName, image_count: int) -> int:
        """Return `epochs`, or its default for a train split of `image_count` images.

        A larger dataset gets fewer epochs but more steps: 80 to fine-tune on 640 images, and 23 on 15,000.
        """
        if self.epochs:
            return self.epochs
        finetune_epochs = min(100, max(12, 1060 / image_count**0.4))
        epoch_factors = {"base": 2.4, "sparse": 0.15, "finetune": 1}
        return max(1, round(finetune_epochs * epoch_factors[stage]))


class SparseSettings(StageSettings):
    """Sparse training, with SGD."""

    sparsity: float | None = Field(None, ge=0)
    """The L1 coefficient on γ. 0 skips the stage. By default it is scaled to the number of steps."""
    schedule: Annotated[str, SCHEDULES] = "linear"
    """How the coefficient decays: to a tenth (`linear`, `cosine`), or ×0.01 from halfway (`step`)."""
    beta_factor: float = Field(10, ge=0)
    """The penalty on β, as a multiple of `sparsity`. It does not decay."""
    lr: float = Field(0.01, gt=0)
    """The peak learning rate."""


class PruningScopeSettings(Settings):
    """The channels and blocks that may be pruned. Sparse training penalizes the same set."""

    mode: PruningMode = "channels"
    """Prune all `channels`, those with `no_shortcuts`, entire `layers`, or channels and layers `combined`."""
    keep_head: bool = False
    """Exclude the head's branches from pruning."""
    exempt: tuple[str, ...] = ()
    """Layers to exclude from pruning, by name or pattern, such as `model.0` or `model.2.*`."""


class PruneSettings(PruningScopeSettings):
    """Selection and removal of channels, blocks and detection levels."""

    ratio: float = Field(0.5, ge=0, lt=1)
    """The fraction of `measure` to remove. Pruning removes as much as possible without exceeding it."""
    measure: Literal["flops", "channels", "latency"] = "flops"
    """The cost that `ratio` refers to: FLOPs, prunable channels, or estimated latency on the target."""
    align: int = Field(8, ge=1)
    """Each pruned layer keeps a multiple of this many channels."""
    rounding: Literal["up", "nearest"] = "up"
    """Round a channel count `up`, or to the multiple whose score is `nearest` the threshold."""
    criterion: Annotated[str, CRITERIA] = "gamma"
    """Rank channels by |γ|, by |γ| and filter norm, or by Fisher importance per unit of cost."""
    layer_cap: float = Field(1, gt=0, le=1)
    """The largest fraction of a layer's channels that may be removed."""
    layer_threshold: float = Field(0.5, ge=0, lt=1)
    """A block is removed if more than this fraction of the channels in one of its layers is selected."""
    levels: Literal["keep", "heads", "stage"] = "keep"
    """Remove the `heads` of detection levels that no class needs, or the deepest backbone `stage` too."""
    activation: Literal["keep", "relu"] = "keep"
    """`relu` replaces SiLU and other smooth activations after the last step. That requires fine-tuning."""


class FitSettings(StageSettings):
    """Training without the penalty, with AdamW."""

    lr: float = Field(0.002, gt=0)
    """The peak learning rate."""


class FinetuneSettings(FitSettings):
    """Training a pruned model."""

    lr: float = Field(0.004, gt=0)
    """The peak learning rate. A sweep that raises the default `train.batch` raises this default too."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """`muon` applies to the convolution weights. All other parameters always use AdamW."""
    augment: float = Field(0.4, ge=0, le=1)
    """Scales the checkpoint's zoom, color jitter and mosaic epoch count. Small models underfit at 1."""
    distill: float = Field(1, ge=0)
    """The weight of the distillation loss, with the base model as teacher. 0 disables distillation."""
    echo: int | None = Field(None, ge=1)
    """How many times each augmented batch is used (data echoing). By default 3 on a CPU and 1 on a GPU."""
