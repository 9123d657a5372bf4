"""Deserialization of checkpoint files, whichever Ultralytics release and pickler wrote them.

An untrusted file is read by torch's weights-only unpickler. Stock classes are restored without being called,
and every other global becomes an inert `Placeholder`, so unused objects such as a stale loss are harmless.
"""

import _compat_pickle
import contextlib
import importlib
import io
import itertools
import pickle
import pickletools
import threading
import types
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
import ultralytics
from torch import _weights_only_unpickler, nn
from ultralytics.nn import tasks

from slimcore.errors import SlimError

_RENAMED_MODULES = {
    "ultralytics.yolo.utils": "ultralytics.utils",
    "ultralytics.yolo.v8": "ultralytics.models.yolo",
    "ultralytics.yolo.data": "ultralytics.data",
}
_RENAMED_GLOBALS = {
    "ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity",
    "ultralytics.nn.tasks.YOLOv10DetectionModel": "ultralytics.nn.tasks.DetectionModel",
    **{
        f"{module}.{name}": "pathlib.Path"
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    },
}
_RESTORABLE_MODULES = (
    *("torch.nn.modules.", "torchvision.models.", "torchvision.ops.", "torchvision.transforms."),
    *("ultralytics.nn.modules.", "ultralytics.nn.tasks.", "ultralytics.nn.distill_model."),
)
"""An untrusted file may hold instances of the `nn.Module` classes that these modules define."""
_RESTORABLE_CLASSES = (
    "torchvision.transforms.",
    "ultralytics.nn.distill_model.FeatureHook.",
    *(f"ultralytics.data.augment.{name}." for name in ("CenterCrop", "ClassifyLetterBox", "ToTensor")),
)
"""Non-module classes that an untrusted file may also contain instances of."""
_IGNORABLE_GLOBALS = (
    *("torch.", "torchvision.", "ultralytics.", "numpy.", "dill.", "omegaconf.", "argparse.", "datetime."),
    *("collections.", "functools.", "typing.", "contextlib.", "copyreg."),
    *(f"builtins.{name}." for name in ("dict", "list", "tuple", "int", "float", "str", "bool", "object")),
)
"""Prefixes of the globals that trainers store. An untrusted file with any other global is rejected."""
_DISTRIBUTED_WRAPPER = "torch.nn.parallel.distributed.DistributedDataParallel"
"""Restoring it requires a process group."""
_LEGACY_PICKLE_COUNT = 4
"""torch's legacy format starts with a magic number, a version, system information and the object."""
_safe_globals_lock = threading.Lock()


class Placeholder(nn.Module):
    """Replaces a global that is not trusted or not installed. It stores its arguments and state."""

    global_name = ""
    is_missing = False
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> "Placeholder":
        instance = super().__new__(cls)
        nn.Module.__init__(instance)
        instance.arguments = arguments
        if cls.__name__ == "OptimizedModule" and arguments:
            instance._orig_mod = arguments[0]  # `torch.compile` pickles its module as an argument.
        return instance

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_pickle(path: Path, *, trust: bool) -> Any:
    """Deserialize a file written by `torch.save`.

    Args:
        path: The file.
        trust: Whether the file may import modules and run code.

    Raises:
        SlimError: The file cannot be read. The message names the cause.
    """
    try:
        global_names = _scan_globals(path, trust=trust)
    except OSError as error:
        raise SlimError(f"Cannot read {path}: {error.strerror}.") from error
    if any(name.startswith(("models.yolo.", "models.common.")) for name in global_names):
        raise SlimError(
            f"{path} comes from the old YOLOv5 repository. Train it again with the ultralytics package."
        )
    placeholders: list[type[Placeholder]] = []
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if trust:
                return _load_trusted(file, placeholders)
            return _load_restricted(path, file, global_names, placeholders)
    except SlimError:
        raise
    except Exception as error:
        # Unpickling calls into arbitrary classes, so any exception type is possible.
        raise SlimError(_describe_failure(path, error, placeholders, trust=trust)) from error


def require_resolved(path: Path, model: nn.Module) -> None:
    """Raise a SlimError if `model` references a `Placeholder`, or an object that cannot be pickled again."""
    placeholders = []

    class Inspector(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            if _is_placeholder(obj):
                placeholders.append(obj if isinstance(obj, type) else type(obj))
                return 0
            return 0 if isinstance(obj, torch.Tensor) else None

    try:
        Inspector(io.BytesIO()).dump(model)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SlimError(
            f"{path} holds an object that a pruned checkpoint cannot store ({error}). "
            "Define it in an importable module, and save the checkpoint again."
        ) from error
    if placeholders:
        raise SlimError(_describe_placeholders(path, placeholders))


def _scan_globals(path: Path, *, trust: bool) -> set[str]:
    """List the globals that a file's pickle imports, without running it."""
    with path.open("rb") as file:
        header = file.read(64)
        if header.startswith(b"version https://git-lfs"):
            raise SlimError(f"{path} is a Git LFS pointer, not a checkpoint. Run `git lfs pull`.")
        if not header.startswith((b"PK", pickle.PROTO)):
            raise SlimError(f"{path} is not a checkpoint: it starts with {header[:16]!r}. Download it again.")
        is_zip = header.startswith(b"PK")
        file.seek(0)
        try:
            if is_zip:
                opcodes = list(pickletools.genops(_read_archived_pickle(path, file)))
            else:
                opcodes = [op for _ in range(_LEGACY_PICKLE_COUNT) for op in pickletools.genops(file)]
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            raise SlimError(
                f"{path} is truncated or damaged ({error}). Copy or download it again."
            ) from error
    protocol = max(opcode.proto for opcode, _, _ in opcodes)
    if not trust and (protocol > 2 or not is_zip):
        encoding = f"pickle protocol {protocol}" if is_zip else "torch's legacy non-zip format"
        raise SlimError(
            f"{path} uses {encoding}, which the restricted loader cannot read. "
            "If you trust it, add --trust-model."
        )
    pairs = (str(argument).partition(" ")[::2] for opcode, argument, _ in opcodes if opcode.name == "GLOBAL")
    return {_get_python3_name(*pair) for pair in pairs}


def _read_archived_pickle(path: Path, file: IO[bytes]) -> bytes:
    with zipfile.ZipFile(file) as archive:
        records = {name.partition("/")[2]: name for name in archive.namelist()}
        if "constants.pkl" in records:
            raise SlimError(
                f"{path} is a TorchScript export. Exports cannot be pruned: use the original .pt."
            )
        if "data.pkl" not in records:
            raise SlimError(f"{path} is a zip archive, not a checkpoint. Extract the .pt file from it.")
        # torch does not verify checksums, and writes 0 if it is configured not to compute them.
        for record in archive.infolist():
            if record.CRC:
                archive.read(record)  # Raises BadZipFile on a mismatch.
            else:
                del record.CRC
        return archive.read(records["data.pkl"])


def _get_python3_name(module: str, name: str) -> str:
    """Protocol 2 stores the names of Python 2, such as `__builtin__.long`."""
    renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
    return ".".join(_compat_pickle.NAME_MAPPING.get((module, name), renamed))


def _get_current_name(name: str) -> str:
    for previous, current in _RENAMED_MODULES.items():
        if name.startswith(f"{previous}."):
            return current + name.removeprefix(previous)
    return _RENAMED_GLOBALS.get(name, name)


def _create_placeholder(name: str, *, is_missing: bool) -> type[Placeholder]:
    return type(name.rpartition(".")[2], (Placeholder,), {"global_name": name, "is_missing": is_missing})


def _load_trusted(file: IO[bytes], placeholders: list[type[Placeholder]]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            stored_name = _get_python3_name(module, name)
            if (current_name := _get_current_name(stored_name)) != stored_name:
                module, _, name = current_name.rpartition(".")
            if current_name != _DISTRIBUTED_WRAPPER:
                with contextlib.suppress(ImportError, AttributeError):
                    return super().find_class(module, name)
            if current_name == "dill._dill._load_type":
                return _load_dill_type
            placeholders.append(_create_placeholder(stored_name, is_missing=True))
            return placeholders[-1]

    pickle_module = types.SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=pickle.load)
    return torch.load(file, map_location="cpu", pickle_module=pickle_module, weights_only=False)


def _load_restricted(
    path: Path, file: IO[bytes], global_names: set[str], placeholders: list[type[Placeholder]]
) -> Any:
    allowed = {
        name: _resolve_restricted(name)
        for name in global_names - _weights_only_unpickler._get_allowed_globals().keys()
    }
    placeholders += filter(_is_placeholder, allowed.values())
    untrusted = [cls for cls in placeholders if not f"{cls.global_name}.".startswith(_IGNORABLE_GLOBALS)]
    if untrusted:
        raise SlimError(_describe_placeholders(path, untrusted))
    # The allowlist is process-global, and existing entries would override these.
    with _safe_globals_lock:
        previous = torch.serialization.get_safe_globals()
        torch.serialization.clear_safe_globals()
        try:
            torch.serialization.add_safe_globals([(value, name) for name, value in allowed.items()])
            return torch.load(file, map_location="cpu", weights_only=True)
        finally:
            torch.serialization.clear_safe_globals()
            torch.serialization.add_safe_globals(previous)


def _resolve_restricted(stored_name: str) -> Any:
    """Return the object that replaces the global `stored_name` in an untrusted file."""
    name = _get_current_name(stored_name)
    substitutes = {
        "builtins.getattr": _get_attribute,
        "collections.defaultdict": lambda *_: {},
        "dill._dill._load_type": _load_dill_type,
        "numpy.core.multiarray.scalar": _load_numpy_scalar,
        "numpy._core.multiarray.scalar": _load_numpy_scalar,
        "numpy.asarray": np.asarray,
        "pathlib.Path": Path,
    }
    if name in substitutes:
        return substitutes[name]
    if name == "torchvision.transforms.functional.InterpolationMode":
        from torchvision.transforms import InterpolationMode  # torchvision takes seconds to import.

        return InterpolationMode
    is_plain_class = f"{name}.".startswith(_RESTORABLE_CLASSES)
    if not is_plain_class and not name.startswith(_RESTORABLE_MODULES):
        return _create_placeholder(stored_name, is_missing=False)
    module, _, attribute = name.rpartition(".")
    try:
        cls = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError):
        return _create_placeholder(stored_name, is_missing=True)
    # A module also exposes what it imports, such as `pathlib.Path`.
    if isinstance(cls, type) and (
        issubclass(cls, nn.Module) or (is_plain_class and cls.__module__ == module)
    ):
        return tasks._Restore(cls)
    return _create_placeholder(stored_name, is_missing=False)


def _get_attribute(owner: Any, name: str) -> Any:
    """Replace `getattr`. Ultralytics' version allows only `forward` methods and enum members."""
    if _is_placeholder(owner):
        return owner
    return tasks._SafeLoad._build()["builtins.getattr"](owner, name)


def _is_placeholder(value: Any) -> bool:
    return issubclass(value if isinstance(value, type) else type(value), Placeholder)


def _load_dill_type(name: str) -> type:
    """Ultralytics 8.0 and 8.1 pickle with dill if it is installed, which stores built-in types by name."""
    if name != "set":
        raise pickle.UnpicklingError(f"the type {name!r} requires the dill package")
    return set


def _load_numpy_scalar(dtype: Placeholder, content: bytes) -> Any:
    return np.frombuffer(content, str(dtype.arguments[0])).item()


def _describe_placeholders(path: Path, placeholders: Iterable[type[Placeholder]]) -> str:
    def format_names(classes: Iterable[type[Placeholder]]) -> str:
        return ", ".join(itertools.islice(sorted({cls.global_name for cls in classes}), 5))

    missing = [cls for cls in placeholders if cls.is_missing]
    if not missing:
        return f"{path} would run code from {format_names(placeholders)}. If you trust it, add --trust-model."
    if any(cls.global_name.startswith("ultralytics.") for cls in missing):
        return (
            f"{path} needs {format_names(missing)}, which Ultralytics {ultralytics.__version__} does not "
            "define. It comes from a fork or a newer release. Put that version on PYTHONPATH."
        )
    return (
        f"{path} needs {format_names(missing)}, which cannot be imported. "
        "Install the module that defines it, or put it on PYTHONPATH."
    )


def _describe_failure(
    path: Path, error: Exception, placeholders: list[type[Placeholder]], *, trust: bool
) -> str:
    # torch wraps its restricted unpickler's error in a long generic message.
    is_rejected = isinstance(error, pickle.UnpicklingError) and not trust
    original_error = error.__context__ if is_rejected and error.__context__ else error
    cause = str(original_error).partition("\n")[0]
    missing = [cls for cls in placeholders if cls.is_missing]
    if missing and isinstance(error, pickle.UnpicklingError | AttributeError | TypeError):
        return _describe_placeholders(path, missing)
    if is_rejected:
        return f"The restricted loader cannot read {path} ({cause}). If you trust it, add --trust-model."
    return f"{path} cannot be deserialized ({type(error).__name__}: {cause})."
