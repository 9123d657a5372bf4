import functools

import onnxruntime

from slimcore.latency.agent.backend import RuntimeBackend


class ReferenceBackend(RuntimeBackend):
    """ONNX Runtime without graph optimizations."""

    def __init__(self, request, model_paths):
        self.request, self.version = request, f"reference {onnxruntime.__version__}"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = request.threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        sessions = [onnxruntime.InferenceSession(str(path), options) for path in model_paths]
        self.networks = [functools.partial(run_session, session) for session in sessions]


def run_session(session, image):
    return session.run(None, {session.get_inputs()[0].name: image})
