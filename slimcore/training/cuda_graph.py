"""Capture and replay of a complete optimizer step as one CUDA graph.

An eager step of a small network is bound by the host's kernel launches. A graph replays them all at once.
"""

import functools
import gc
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from slimcore.yolo.images import Batch

LossTerms = dict[str, Tensor]
StepFunction = Callable[[list[Batch]], LossTerms]

MAX_QUEUED_STEPS = 2
"""Maximum number of unfinished replays. It bounds the pinned memory and the latency of a pause."""


class CaptureError(Exception):
    """The step cannot be captured. It has not been executed."""


@dataclass(frozen=True)
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    inputs: list[Batch]
    outputs: LossTerms


@functools.cache
def get_stream(purpose: str, device_index: int) -> torch.cuda.Stream:
    """Return this process's stream for `purpose`. cuBLAS keeps a workspace for every stream that it uses."""
    return torch.cuda.Stream(device_index)


@contextmanager
def fork_stream(stream: torch.cuda.Stream | None) -> Iterator[None]:
    """Queue the block's work on `stream`, after the current stream's queued work."""
    if stream is None:
        yield
        return
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield


def join_stream(stream: torch.cuda.Stream | None) -> None:
    """Make the current stream wait for the work queued on `stream`."""
    if stream is not None:
        torch.cuda.current_stream().wait_stream(stream)


class GraphedStep:
    """Replays `step`, which must keep all its state in tensors that it updates in place.

    The first two calls run eagerly: one fills lazy caches, and one checks that capture is possible. Each
    shape of input then gets its own graph. They share one memory pool, since only one runs at a time.
    """

    def __init__(self, step: StepFunction) -> None:
        self._step = step
        self._stream = get_stream("capture", torch.cuda.current_device())
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[torch.Size, ...], _CapturedStep] = {}
        self._queued_steps: deque[torch.cuda.Event] = deque()
        self._eager_step_count = 0
        self._capture_error_message: str | None = None

    def __call__(self, batches: list[Batch]) -> LossTerms:
        """Execute one step.

        Raises:
            CaptureError: The caller must execute this step and the later ones eagerly.
        """
        if self._eager_step_count < 2:
            return self._run_eagerly(batches)
        if self._capture_error_message:
            raise CaptureError(self._capture_error_message)
        shapes = tuple(tensor.shape for batch in batches for tensor in batch.values())
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture(batches)
        captured = self._graphs[shapes]
        for static_batch, batch in zip(captured.inputs, batches, strict=True):
            for key, tensor in batch.items():
                static_batch[key].copy_(tensor)
        captured.graph.replay()
        self._limit_queue()
        return dict(zip(captured.outputs, torch.stack(list(captured.outputs.values())), strict=True))

    def _run_eagerly(self, batches: list[Batch]) -> LossTerms:
        # A failed capture can leave the process's CUDA state unusable, so known causes are detected first.
        random_state = _get_host_random_state()
        with (
            warnings.catch_warnings(record=True, action="always") as recorded_warnings,
            fork_stream(self._stream),
        ):
            torch.cuda.set_sync_debug_mode("warn")
            try:
                terms = self._step(batches)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        join_stream(self._stream)
        self._eager_step_count += 1
        self._capture_error_message = None
        if random_state != _get_host_random_state():
            self._capture_error_message = "the model draws random numbers on the host"
        for warning in recorded_warnings:
            if "synchronizing CUDA operation" in str(warning.message):
                self._capture_error_message = (
                    f"{warning.filename}:{warning.lineno} synchronizes with the host"
                )
        return terms

    def _capture(self, batches: list[Batch]) -> _CapturedStep:
        # A collection during the capture would invalidate it if it destroyed an older graph.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        inputs = [{key: tensor.clone() for key, tensor in batch.items()} for batch in batches]
        try:
            # The outer context restores the current stream even if ending the capture fails.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"),
            ):
                outputs = self._step(inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._reset_after_failed_capture()
            cause = error.__context__ or error
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            raise CaptureError(str(cause).partition("\n")[0]) from error
        return _CapturedStep(graph, inputs, outputs)

    def _reset_after_failed_capture(self) -> None:
        """Take the allocator and the CUDA random number generator out of capture mode."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._memory_pool)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream, capture_error_mode="thread_local"):
            torch.zeros(1, device="cuda")

    def _limit_queue(self) -> None:
        event = torch.cuda.Event(blocking=True)
        event.record()
        self._queued_steps.append(event)
        if len(self._queued_steps) > MAX_QUEUED_STEPS:
            self._queued_steps.popleft().synchronize()


def _get_host_random_state() -> tuple[object, ...]:
    return random.getstate(), torch.get_rng_state().numpy().tobytes()
