"""Result records of slimcore's stages. Importing this module does not import torch.

The field names are stored in sweeps and releases, so renaming one requires a migration.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

Task = Literal["detect", "obb", "segment", "pose", "classify"]

METRIC_NAMES: dict[Task, str] = {
    "detect": "mAP50-95",
    "obb": "mAP50-95",
    "segment": "mask mAP50-95",
    "pose": "pose mAP50-95",
    "classify": "top-1 accuracy",
}


class Result(BaseModel):
    """Base class of the immutable result records."""

    model_config = ConfigDict(frozen=True)


class DeploymentCounts(Result):
    """Detection counts by confidence, as `predict` runs. `slimcore.deployment_counts` packs them."""

    class_names: tuple[str, ...]
    class_objects: tuple[int, ...]
    """The number of labelled objects of each class."""
    size_objects: tuple[int, ...]
    """The number of labelled objects of each size."""
    histograms: str = Field(repr=False)
    """The compressed counts of true and false positives, in Base64."""


class AccuracyMetrics(Result):
    """The task's metric on one split, from 0 to 1. For a classifier, both mAP fields hold top-1 accuracy."""

    map50: float
    map50_95: float
    per_class: tuple[tuple[str, float], ...] = ()
    """Name and AP50-95 of each class that has objects in the split."""
    folds: tuple[float, ...] = ()
    """`map50_95` with each fold of the images excluded in turn. The folds are the same for every model."""
    deployment_counts: DeploymentCounts | None = None
    """The source of precision and recall at any threshold. Only a final evaluation on val has them."""

    def compute_difference_standard_error(self, other: "AccuracyMetrics") -> float | None:
        """Return the jackknife standard error of the score difference, or None without matching folds."""
        if len(self.folds) < 2 or len(self.folds) != len(other.folds):
            return None
        differences = [a - b for a, b in zip(self.folds, other.folds, strict=True)]
        mean = sum(differences) / len(differences)
        return (sum((x - mean) ** 2 for x in differences) * (1 - 1 / len(differences))) ** 0.5


class Histogram(Result):
    """Histogram of |γ| over all BatchNorm channels. Bins start at 0, and the last has no upper bound."""

    width: float
    counts: tuple[int, ...]

    @property
    def mean(self) -> float:
        return (
            self.width
            * sum((index + 0.5) * count for index, count in enumerate(self.counts))
            / sum(self.counts)
        )


class Detection(NamedTuple):
    """A labelled or predicted object. Points are `x,y x,y ...`, in thousandths of the image's dimensions."""

    cls: int
    score: float
    outline: str = ""
    keypoints: str = ""


class ExampleImage(Result):
    """A val image on which the report compares models' predictions."""

    name: str
    jpeg: str
    """A Base64-encoded thumbnail."""
    labels: tuple[Detection, ...]


class ConvertedEvaluation(Result):
    """The accuracy of a checkpoint's file for one runtime, in float16 or INT8."""

    val: AccuracyMetrics
    test: AccuracyMetrics | None = None
    runtime: str
    """The runtime that computed the scores on a CPU. ONNX Runtime substitutes for one that cannot."""
    float_layers: tuple[str, ...] = ()
    """The layers that an INT8 file keeps in floating point because they were measured to be sensitive."""


class EvaluationResult(Result):
    """A saved checkpoint's accuracy and size."""

    val: AccuracyMetrics
    test: AccuracyMetrics | None = None
    """For reporting only. Neither the search nor model selection uses it."""
    params: int
    gflops: float
    gammas: Histogram | None = None
    marks: tuple[tuple[Detection, ...], ...] = ()
    """The model's detections on each `ExampleImage`."""
    evaluator: str | None = None
    """The version of the code that computed the scores. None if slimsweep 0.1.0 stored them."""
    converted: dict[str, ConvertedEvaluation] = {}
    """The scores in each target's precision other than fp32, by `Target.conversion_key`."""

    def select_conversion(self, key: str | None) -> "EvaluationResult":
        """Return this result with the `val` and `test` of `converted[key]`, or unchanged without that key."""
        if key not in self.converted:
            return self
        return self.model_copy(update={"val": self.converted[key].val, "test": self.converted[key].test})

    def get_float_layers(self, key: str | None) -> tuple[str, ...]:
        """Return the `float_layers` of `converted[key]`, or none without that key."""
        return self.converted[key].float_layers if key in self.converted else ()


class ModelSize(Result):
    """A model's parameter count and inference cost."""

    params: int
    gflops: float


# A driver holds about 100 of these per trial, and a pydantic model takes several times the memory.
@dataclass(frozen=True, kw_only=True, slots=True)
class EpochMetrics:
    """One point of the training curves."""

    epoch: int
    """One-based."""
    values: dict[str, float]
    """Loss terms and `lr`; `gamma_small` in sparse training; `map50` and `map50_95` at some epochs."""
    evaluator: str | None = None
    """The version of the code that computed the scores in `values`, as in `EvaluationResult`."""


class BenchmarkEnvironment(Result):
    """The conditions of a benchmark. Measurements are comparable only if all fields are equal."""

    device: str
    runtime: str
    """Name, version, and any provider and options."""
    precision: str
    threads: int
    power: str = ""
    """The power mode and the CPU frequency governor, if the system reports them."""

    def __str__(self) -> str:
        power = f", power: {self.power}" if self.power else ""
        return f"{self.device}, {self.runtime}, {self.precision}, threads: {self.threads}{power}"


class LatencyMeasurement(BenchmarkEnvironment):
    """An exported model's latency at batch size 1, and the baseline model's on the same target."""

    median_ms: float
    """The median over the most stable window of runs. `p95_ms` is over all runs."""
    p95_ms: float
    base_median_ms: float
    """The baseline model's median in the same measurement."""
    runs: int
    slowdown: float = 1.0
    """The factor by which concurrent load slowed either model, estimated from the runs. 1 if it did not."""
    is_interleaved: bool = True
    """False if the baseline ran at another time, so that its median says nothing about drift or load."""
    is_final: bool = False
    """Whether every retry was also disturbed, in which case a resumed sweep does not measure again."""
    float_layers: tuple[str, ...] = ()
    """The `ConvertedEvaluation.float_layers` of the measured file."""
    base_float_layers: tuple[str, ...] = ()
    """Those of the baseline model's file."""
    float32_median_ms: float | None = None
    """For the baseline on a target whose precision is not fp32, its median in fp32 on that target."""

    @property
    def conditions(self) -> BenchmarkEnvironment:
        return BenchmarkEnvironment(**self.model_dump())

    @property
    def latency_ratio(self) -> float:
        """The median latency divided by the baseline model's."""
        return self.median_ms / self.base_median_ms


class LayerLatencyModel(Result):
    """A linear model of one convolution's latency on a target, in milliseconds."""

    block: int
    """The target's channel block size. Channel counts are rounded up to a multiple of it."""
    rates: tuple[float, ...]
    error: float
    """The root mean square of the relative error on the measurements that the model was fitted to."""

    @staticmethod
    def compute_features(
        block: int, taps: float, smooth: float, inputs: int, outputs: int, *, depthwise: bool
    ) -> tuple[float, ...]:
        """Return a convolution's regression features. The arguments are described in `estimate_ms`.

        Returns:
            The counts of calls, multiply-adds, input loads, depthwise multiply-adds and smooth activations.
        """
        # The image's channels (fewer than 4) are not padded to the block size.
        if inputs >= 4:
            inputs += -inputs % block
        outputs += -outputs % block
        loads = 0 if depthwise else taps * inputs
        depthwise_multiply_adds = taps * outputs if depthwise else 0
        return 1, loads * outputs, loads, depthwise_multiply_adds, smooth * outputs

    def without_smooth_activations(self) -> "LayerLatencyModel":
        """Return the model for a network with ReLU, which a runtime fuses into the convolution."""
        return self.model_copy(update={"rates": (*self.rates[:-1], 0.0)})

    def estimate_ms(self, taps: float, smooth: float, inputs: int, outputs: int, *, depthwise: bool) -> float:
        """Estimate the latency of one convolution.

        Args:
            taps: The kernel area times the output area.
            smooth: The output area if SiLU follows the convolution, or else 0.
            inputs: The number of input channels.
            outputs: The number of output channels.
            depthwise: Whether the convolution is depthwise.
        """
        features = self.compute_features(self.block, taps, smooth, inputs, outputs, depthwise=depthwise)
        return sum(rate * amount for rate, amount in zip(self.rates, features, strict=True))


@dataclass(frozen=True, kw_only=True, slots=True)
class LayerChange:
    """A convolution's output channels. `after` is 0 if the layer was removed."""

    name: str
    before: int
    after: int


class LevelChange(Result):
    """The removed detection levels, and the object sizes that justified their removal."""

    removed: tuple[str, ...]
    """Level names, such as `P5`."""
    kept: tuple[str, ...]
    stage: str | None = None
    """The level of the deepest backbone stage, if that stage was also removed."""
    object_sizes: tuple[float, float]
    """The longer side of the smallest and the largest object checked, in pixels at `imgsz`."""


class PruneReport(Result):
    """The result of pruning one model."""

    measure: str
    whole: float = 1
    """The unpruned model's size in `measure`."""
    ratio: float = 0
    ratio_reached: float = 0
    steps: tuple[float, ...] = ()
    """The cumulative pruning ratio after level removal, and then after each step."""
    safe_gamma: float
    """The smallest per-layer maximum of |γ|: a higher threshold would empty a layer."""
    safe_ratio: float
    """The ratio at which the threshold reaches `safe_gamma`."""
    removed_gamma_share: float = 0
    """The removed fraction of the prunable channels' total |γ|. Near `ratio` if sparsity was ineffective."""
    gammas: Histogram | None = None
    """The histogram immediately before pruning."""
    layers: tuple[LayerChange, ...]
    removed_blocks: tuple[str, ...] = ()
    whole_blocks: tuple[str, ...] = ()
    """Blocks left unpruned because they use an operation that the tracer does not support."""
    levels: LevelChange | None = None
