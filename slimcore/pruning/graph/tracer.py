"""Builds a network's dependency graph from one forward pass, without model-specific rules.

Each channel gets an id. An addition merges ids, a concatenation joins id arrays, and an even split couples
the channel counts of its parts. A depthwise convolution preserves ids, as does any module or operation that
is elementwise in a test on random data. Any other operation pins the calling module and its inputs, since
that module may reshape them by their width.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from slimcore.pruning.graph import activations
from slimcore.pruning.graph.couplings import ChannelCouplings
from slimcore.pruning.graph.dependency_graph import (
    Block,
    ChannelIds,
    DependencyGraph,
    Layer,
    NormLayer,
    is_inside_module,
)
from slimcore.yolo import blocks
from slimcore.yolo.activation import SMOOTH_ACTIVATION_TYPES
from slimcore.yolo.checkpoint import Network

SMOOTH_ACTIVATIONS = {module_type.__name__.lower() for module_type in SMOOTH_ACTIVATION_TYPES}
"""The names of the `torch.nn.functional` functions that those modules call."""
# Each processes channels independently, and maps an all-zero channel to zero.
PER_CHANNEL_OPERATIONS = {
    *SMOOTH_ACTIVATIONS,
    *("relu", "relu6", "leaky_relu", "hardtanh"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "pad", "flatten"),
    *("dropout", "detach", "contiguous", "clone", "float"),
}
METADATA_OPERATIONS = {"__get__", "size", "dim", "numel", "is_floating_point", "__len__"}


def trace_model(model: Network) -> DependencyGraph:
    """Run `model` on a probe image and return its dependency graph."""
    tracer, image = _Tracer(model), blocks.create_probe_image(model)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(tracer.create_pre_hook(name)))
            stack.enter_context(module.register_forward_hook(tracer.on_module_exit))
        stack.enter_context(blocks.enable_all_branches(model))
        with tracer:
            outputs = model(image)
    tracer.pin_channels(blocks.list_prediction_tensors(outputs))
    return tracer.build_graph(image.shape[-1])


@dataclass
class _ModuleCall:
    name: str
    module: nn.Module
    inputs: list[Tensor]
    first_id: int
    unsupported_operation: str | None = None


class _Tracer(TorchFunctionMode):
    """Propagates channel ids through torch operations. Module hooks maintain the call stack."""

    def __init__(self, model: Network) -> None:
        super().__init__()
        self._model, self._head_name = model, blocks.get_head_name(model)
        self._training_only_modules = blocks.find_training_only_modules(model)
        self._couplings = ChannelCouplings()
        self._calls: list[_ModuleCall] = []
        self._ids: dict[Tensor, ChannelIds] = {}
        self._unnormalized: dict[Tensor, str] = {}
        self._layers: dict[str, Layer] = {}
        self._norms: dict[str, NormLayer] = {}
        self._blocks: dict[str, tuple[Tensor, Tensor]] = {}
        self._smooth_positions: dict[str, int] = {}
        self._concat_offsets: dict[Tensor, int] = {}
        self._splits: dict[str, ChannelIds] = {}
        self._unsupported_operations: dict[str, str] = {}
        self._activations: dict[str, ChannelIds] = {}
        self._elementwise_cache: dict[tuple[nn.Module, int], tuple[bool, bool]] = {}
        self._activation_call: _ModuleCall | None = None
        """While this is set, operations are not traced: the call counts as one elementwise operation."""

    def create_pre_hook(self, name: str) -> Callable[[nn.Module, Any], None]:
        def on_module_enter(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            call = _ModuleCall(name, module, _list_tensors(inputs), self._couplings.id_count)
            self._calls.append(call)
            is_feature_map = len(inputs) == 1 and isinstance(inputs[0], Tensor) and inputs[0].ndim == 4
            if is_feature_map and inputs[0] in self._ids and self._activation_call is None:
                self._activation_call = call
                if not self._probe_module(call)[0]:
                    self._activation_call = None

        return on_module_enter

    def _probe_module(self, call: _ModuleCall) -> tuple[bool, bool]:
        """Return whether the called module is elementwise, and whether it is also smooth."""
        key = call.module, call.inputs[0].shape[1]
        if key not in self._elementwise_cache:
            is_elementwise = activations.is_elementwise_module(*key)
            self._elementwise_cache[key] = is_elementwise, is_elementwise and activations.is_smooth(*key)
        return self._elementwise_cache[key]

    def _trace_activation(self, call: _ModuleCall, output: Tensor) -> None:
        source = call.inputs[0]
        if source in self._unnormalized and not (output is source and isinstance(call.module, nn.Identity)):
            self.pin_channels([source])
        self._ids[output] = ids = self._ids[source]
        if self._probe_module(call)[1]:
            self._mark_smooth(self._calls[-1].module, output)
        if activations.list_channel_tensors(call.module, len(ids)):
            # A shared module has one set of parameters for all its calls.
            self._couplings.merge_ids(self._activations.setdefault(call.name, ids), ids)

    def _mark_smooth(self, owner: nn.Module, output: Tensor) -> None:
        if owner not in self._training_only_modules:
            last_layer_name = next(
                (layer.name for layer in reversed(self._layers.values()) if layer.macs_per_pair), ""
            )
            self._smooth_positions[last_layer_name] = output.shape[2:].numel()

    def on_module_exit(self, module: nn.Module, _: Any, output: Any) -> None:
        call = self._calls.pop()
        if call is self._activation_call:
            self._trace_activation(call, output)
            self._activation_call = None
        # The head reshapes only its last convolutions' outputs, and those are pinned as they are used.
        if call.unsupported_operation and call.name != self._head_name:
            self.pin_channels(call.inputs)
            self._couplings.pinned.append(np.arange(call.first_id, self._couplings.id_count))
            description = f"{type(module).__name__} calls {call.unsupported_operation}"
            self._unsupported_operations.setdefault(call.name, description)
        if blocks.can_be_skipped(self._model, call.name) and call.inputs[0].shape == output.shape:
            self._get_channel_ids(output)
            self._get_channel_ids(call.inputs[0])
            self._blocks[call.name] = call.inputs[0], output

    def pin_channels(self, tensors: list[Tensor]) -> None:
        """Exclude the channels of `tensors` from pruning."""
        self._couplings.pinned += [self._ids[tensor] for tensor in tensors if tensor in self._ids]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        name = func.__name__.strip("_")
        if self._activation_call or (func.__name__ in METADATA_OPERATIONS and not isinstance(output, Tensor)):
            return output
        operands = _list_tensors((args, kwargs))
        if name != "batch_norm":
            # Without a BatchNorm there is no γ by which to rank or zero a channel.
            self.pin_channels([tensor for tensor in operands if tensor in self._unnormalized])
        has_traced_operand = any(tensor in self._ids for tensor in operands)
        is_supported = self._trace_operation(name, args, kwargs or {}, output, has_traced_operand)
        if is_supported or not has_traced_operand:
            return output
        if self._is_elementwise_operation(func, (args, kwargs or {}), output):
            self._ids[output] = next(self._ids[tensor] for tensor in operands if tensor in self._ids)
            return output
        self.pin_channels(operands)
        # A per-channel gain pins its operands, but does not constrain the rest of the module.
        if name != "mul" and self._calls[-1].unsupported_operation is None:
            self._calls[-1].unsupported_operation = name
        return output

    def _is_elementwise_operation(self, func: Any, arguments: Any, output: Any) -> bool:
        """Test an operation whose operands are scalars and feature maps of the same channels."""
        if not isinstance(output, Tensor) or output.ndim != 4:
            return False
        features = [
            tensor for tensor in _list_tensors(arguments) if tensor in self._ids or tensor.numel() != 1
        ]
        if not all(
            tensor in self._ids
            and tensor.shape == output.shape
            and np.array_equal(self._ids[tensor], self._ids[features[0]])
            for tensor in features
        ):
            return False

        def call_on(data: Tensor) -> Tensor:
            def replace_tensor(tensor: Tensor) -> Tensor:
                if tensor not in self._ids:
                    return tensor.cpu()
                return data > 0 if tensor.dtype == torch.bool else data.clone()

            args, kwargs = tree_map_only(Tensor, replace_tensor, arguments)
            return func(*args, **kwargs)

        return activations.is_elementwise(lambda _: call_on, output.shape[1])

    def _trace_operation(
        self, name: str, args: Any, kwargs: dict[str, Any], output: Any, has_traced_operand: bool
    ) -> bool:
        """Assign ids to `output`. Return False if the operation is unsupported with these arguments."""
        if name in {"conv2d", "conv_transpose2d", "linear"}:
            return self._trace_layer(args[0], output)
        if name == "batch_norm":
            return self._trace_norm(args[0], output)
        if not has_traced_operand:
            return False
        if (
            name in PER_CHANNEL_OPERATIONS
            and isinstance(output, Tensor)
            and output.shape[:2] == args[0].shape[:2]
        ):
            self._ids[output] = self._get_channel_ids(args[0])
            if name in SMOOTH_ACTIVATIONS:
                self._mark_smooth(self._calls[-1].module, output)
            return True
        if name in {"add", "iadd", "radd"}:
            return self._trace_add(args[0], args[1], output)
        if name in {"cat", "concat"} and _get_argument(args, kwargs, 1, "dim") == 1:
            return self._trace_concat(args[0], output)
        if name in {"chunk", "split"} and _get_argument(args, kwargs, 2, "dim") == 1:
            return self._trace_split(args[0], output, by_count=name == "chunk")
        return False

    def _get_channel_ids(self, tensor: Tensor) -> ChannelIds:
        """Return the ids of `tensor`. An untraced tensor gets new, pinned ids."""
        if tensor not in self._ids:
            self._ids[tensor] = self._couplings.allocate_ids(tensor.shape[1])
            self.pin_channels([tensor])
        return self._ids[tensor]

    def _trace_layer(self, source: Tensor, output: Tensor) -> bool:
        name, module = self._calls[-1].name, self._calls[-1].module
        is_standard_layer = type(module) in {nn.Conv2d, nn.ConvTranspose2d, nn.Linear}
        if not is_standard_layer or source.ndim != (2 if isinstance(module, nn.Linear) else 4):
            return False
        inputs, groups = self._get_channel_ids(source), getattr(module, "groups", 1)
        depthwise = type(module) is nn.Conv2d and 1 < groups == len(inputs) == output.shape[1]
        self._ids[output] = inputs if depthwise else self._couplings.allocate_ids(output.shape[1])
        self._unnormalized[output] = name
        if groups > 1 and not depthwise:
            self.pin_channels([source, output])
        position_count = (source if isinstance(module, nn.ConvTranspose2d) else output).shape[2:].numel()
        kernel_elements = np.prod(getattr(module, "kernel_size", 0)) / (1 if depthwise else groups)
        layer = Layer(
            name=name,
            inputs=inputs,
            outputs=self._ids[output],
            depthwise=depthwise,
            macs_per_pair=0
            if module in self._training_only_modules
            else float(position_count * kernel_elements),
            smooth_positions=0,
            input_size=source.shape[-1],
        )
        # A module that is called twice has one set of weights for both calls.
        first_call = self._layers.setdefault(name, layer)
        self._couplings.merge_ids(first_call.inputs, layer.inputs)
        self._couplings.merge_ids(first_call.outputs, layer.outputs)
        return True

    def _trace_norm(self, source: Tensor, output: Tensor) -> bool:
        name, module = self._calls[-1].name, self._calls[-1].module
        if not (isinstance(module, nn.BatchNorm2d) and module.affine and module.track_running_stats):
            return False
        self._ids[output] = self._get_channel_ids(source)
        norm = NormLayer(name=name, channels=self._ids[output], source_layer=self._unnormalized.get(source))
        self._couplings.merge_ids(self._norms.setdefault(name, norm).channels, norm.channels)
        return True

    def _trace_add(self, first: Tensor, second: Any, output: Tensor) -> bool:
        if isinstance(second, Tensor) and first.shape == second.shape:
            self._couplings.merge_ids(self._get_channel_ids(first), self._get_channel_ids(second))
            if any(
                input_tensor is first or input_tensor is second for input_tensor in self._calls[-1].inputs
            ):
                self._couplings.shortcuts.append(self._get_channel_ids(first))
        elif isinstance(second, Tensor) or second != 0:
            return False
        self._ids[output] = self._get_channel_ids(first)
        return True

    def _trace_concat(self, parts: list[Tensor], output: Tensor) -> bool:
        ids = [self._get_channel_ids(part) for part in parts]
        self._concat_offsets.update(zip(parts, accumulate(map(len, ids), initial=0), strict=False))
        self._ids[output] = np.concatenate(ids)
        return True

    def _trace_split(self, source: Tensor, parts: tuple[Tensor, ...], *, by_count: bool) -> bool:
        call, width = self._calls[-1], parts[0].shape[1]
        is_width_stored = blocks.has_split_width(call.module, width)
        if any(part.shape[1] != width for part in parts) or not (by_count or is_width_stored):
            return False
        ids = np.split(self._get_channel_ids(source), len(parts))
        self._ids.update(zip(parts, ids, strict=True))
        self._couplings.even_splits.append(ids)
        if is_width_stored:
            self._splits[call.name] = ids[0]
        return True

    def build_graph(self, input_size: int) -> DependencyGraph:
        final_ids, groups = self._couplings.resolve_groups()
        unsupported = {
            name: description
            for name, description in self._unsupported_operations.items()
            if not any(
                name != other and is_inside_module(name, other) for other in self._unsupported_operations
            )
        }
        return DependencyGraph(
            id_count=int(final_ids.max()) + 1,
            input_size=input_size,
            layers=tuple(
                replace(
                    layer,
                    inputs=final_ids[layer.inputs],
                    outputs=final_ids[layer.outputs],
                    smooth_positions=self._smooth_positions.get(layer.name, 0),
                )
                for layer in self._layers.values()
            ),
            norms=tuple(replace(norm, channels=final_ids[norm.channels]) for norm in self._norms.values()),
            groups=groups,
            blocks=tuple(self._build_block(name, final_ids) for name in self._blocks),
            splits={name: final_ids[ids] for name, ids in self._splits.items()},
            pinned_modules=tuple(unsupported),
            unsupported_operations=unsupported,
            activations={name: final_ids[ids] for name, ids in self._activations.items()},
        )

    def _build_block(self, name: str, final_ids: ChannelIds) -> Block:
        (input_tensor, output), concat_consumer = (
            self._blocks[name],
            blocks.find_concat_consumer(self._model, name),
        )
        concat_offset = self._concat_offsets[output] if concat_consumer else 0
        return Block(
            name=name,
            is_bottleneck=isinstance(self._model.get_submodule(name), blocks.BOTTLENECK_TYPES),
            inputs=final_ids[self._ids[input_tensor]],
            outputs=final_ids[self._ids[output]],
            concat_consumer=concat_consumer,
            concat_offset=concat_offset,
        )


def _list_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _get_argument(args: Any, kwargs: dict[str, Any], index: int, name: str) -> Any:
    return args[index] if len(args) > index else kwargs.get(name, 0)
