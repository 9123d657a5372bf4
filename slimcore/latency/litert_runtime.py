"""The `litert` runtime. Settings validation imports this module, so the converter is imported on use."""

from typing import TYPE_CHECKING

from slimcore.export.litert import require_litert
from slimcore.latency.runtimes import OnnxRuntimeSpec
from slimcore.plugins import QuantizationScheme, RuntimeSpec

if TYPE_CHECKING:
    import onnx

    from slimcore.export.precision import CalibrationImages
    from slimcore.latency.target import Target


class LiteRtSpec(RuntimeSpec):
    """LiteRT, on a CPU."""

    backend = "slimcore.latency.agent.litert_backend:LiteRtBackend"
    file_suffix = ".tflite"
    converter_packages = ("ai-edge-litert",)
    quantization = QuantizationScheme(
        # Like ONNX Runtime, it computes in integers only across operations that are all quantized.
        op_types=(*OnnxRuntimeSpec.quantization.op_types, "LeakyRelu"),
        # The translation quantizes each bias with the scale that its layer's input has in LiteRT.
        extra_options={"QuantizeBias": False},
        # XNNPACK's int8 kernels do not saturate, so the weights can have 8 bits on a CPU too.
        may_run_on_cpu=False,
    )

    def check_target(self, target: "Target") -> None:
        if target.precision == "fp16":
            raise ValueError("litert does not support precision=fp16. Use fp32 or int8.")
        if target.options or target.provider:
            raise ValueError("litert runs on the CPU, and accepts neither `provider` nor `options`.")

    def convert(
        self, model: "onnx.ModelProto", precision: str, images: "CalibrationImages"
    ) -> dict[str, bytes]:
        require_litert()
        from slimcore.export.litert.translator import translate_model
        from slimcore.export.precision import quantize_to_int8
        from slimcore.yolo import litert_interface

        metadata = litert_interface.build_litert_metadata(model)
        if precision == "int8":
            model = quantize_to_int8(model, self.quantization, images)
        flatbuffer = translate_model(litert_interface.normalize_coordinates(model, metadata))
        return {".tflite": litert_interface.append_metadata(flatbuffer, metadata)}
