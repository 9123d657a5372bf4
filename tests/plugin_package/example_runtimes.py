from slimcore.plugins import RuntimeSpec


class ReferenceSpec(RuntimeSpec):
    backend = "example_backend:ReferenceBackend"
    file_suffix = "_reference.onnx"

    def check_target(self, target):
        if target.precision != "fp32":
            raise ValueError("The reference runtime supports only fp32.")
