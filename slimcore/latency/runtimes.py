"""The built-in runtimes. Settings validation imports this module, so converters are imported on use."""

from typing import TYPE_CHECKING

from slimcore.plugins import WEIGHTED_OP_TYPES, QuantizationScheme, RuntimeSpec

if TYPE_CHECKING:
    import onnx

    from slimcore.export.precision import CalibrationImages
    from slimcore.latency.target import Target


class OnnxRuntimeSpec(RuntimeSpec):
    """ONNX Runtime, with any execution provider."""

    backend = "slimcore.latency.agent.onnxruntime_backend:OnnxRuntimeBackend"
    file_suffix = ".onnx"
    format_name = "onnx"
    # It computes in integers only across operations that are all quantized explicitly.
    quantization = QuantizationScheme(
        op_types=(*WEIGHTED_OP_TYPES, "Sigmoid", "Mul", "Add", "Concat", "MaxPool", "Resize", "Relu"),
        extra_options={},
    )


class OpenVinoSpec(RuntimeSpec):
    """OpenVINO, on any of its devices."""

    backend = "slimcore.latency.agent.openvino_backend:OpenVinoBackend"
    file_suffix = "_openvino_model"
    builds_on_target = True
    computes_in_file_precision = False

    def convert(
        self, model: "onnx.ModelProto", precision: str, images: "CalibrationImages"
    ) -> dict[str, bytes]:
        """Leave the conversion to float16 to OpenVINO."""
        return super().convert(model, "fp32" if precision == "fp16" else precision, images)


class NcnnSpec(RuntimeSpec):
    """NCNN, on a CPU or through Vulkan."""

    backend = "slimcore.latency.agent.ncnn_backend:NcnnBackend"
    file_suffix = "_ncnn_model"
    computes_in_file_precision = False
    converter_packages = ("pnnx",)

    def check_target(self, target: "Target") -> None:
        if target.precision == "int8":
            raise ValueError("ncnn does not support precision=int8: pnnx has no quantizer. Use fp32 or fp16.")
        if target.options or target.provider not in {None, "vulkan"}:
            raise ValueError("ncnn accepts no `options`, and no `provider` other than vulkan.")

    def convert(
        self, model: "onnx.ModelProto", precision: str, images: "CalibrationImages"
    ) -> dict[str, bytes]:
        from slimcore.export.conversion import convert_to_ncnn

        return convert_to_ncnn(model, use_fp16=precision == "fp16")


class TensorRtSpec(RuntimeSpec):
    """TensorRT, on a GPU or a DLA."""

    backend = "slimcore.latency.agent.tensorrt_backend:TensorRtBackend"
    file_suffix = ".engine"
    format_name = "engine"
    default_provider = "gpu"
    # Its parser expects a Q/DQ pair on float weights, and fuses a pair only if it has one consumer.
    quantization = QuantizationScheme(
        extra_options={
            **QuantizationScheme().extra_options,
            "AddQDQPairToWeight": True,
            "DedicatedQDQPair": True,
        },
        has_symmetric_activations=True,
        may_run_on_cpu=False,
    )
    builds_on_target = True

    def check_target(self, target: "Target") -> None:
        if target.provider:
            raise ValueError("tensorrt accepts no `provider`. For a DLA, set `options: {useDLACore: 0}`.")
