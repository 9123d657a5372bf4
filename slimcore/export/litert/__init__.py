"""Translates an ONNX model into a LiteRT flatbuffer. Its modules require the extra `litert`."""

import importlib.util

from slimcore.errors import SlimError


def require_litert() -> None:
    """Raise a `SlimError` unless this machine has the package that defines the `.tflite` format."""
    if importlib.util.find_spec("ai_edge_litert") is None:
        raise SlimError("LiteRT files require their package here too. Run `pip install ai-edge-litert`.")
