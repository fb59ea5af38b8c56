"""Nested Python values as JSON and tensors, so that a checkpoint needs no pickling."""

from __future__ import annotations

import base64
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from h3core.errors import CheckpointError

CONTAINERS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}
MAPPINGS: dict[str, Any] = {"$dict": dict, "$ordered_dict": OrderedDict}
SMALL = 256  # elements


def pack_value(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Convert `value` to JSON, with its tensors moved to `tensors` under keys that start with `name`."""

    def pack_all(items: Any) -> list[Any]:
        return [pack_value(item, f"{name}/{index}", tensors) for index, item in enumerate(items)]

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        tensors[name] = torch.from_numpy(np.frombuffer(value.tobytes() or b"\0", np.uint8).copy())
        return {"$numpy": name, "dtype": value.dtype.str, "shape": value.shape, "scalar": isinstance(value, np.generic)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if torch.is_tensor(value):
        # Small ones may be shared, such as the code books of an 8-bit optimizer's parameters.
        tensors[name] = value.detach().clone() if value.numel() <= SMALL else value.detach()
        return {"$tensor": name, "on_host": value.device.type == "cpu"}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return pack_all(value)
    if isinstance(value, deque):
        return {"$deque": pack_all(value), "maxlen": value.maxlen}
    for tag, container in CONTAINERS.items():
        if isinstance(value, container):
            return {tag: pack_all(value)}
    if isinstance(value, dict):
        tag = "$ordered_dict" if isinstance(value, OrderedDict) else "$dict"
        return {tag: pack_all([key, item] for key, item in value.items())}
    raise CheckpointError(
        f"{name} holds a {type(value).__name__}, which cannot be saved without pickling. Use only tensors, arrays, "
        "numbers, text or bytes, in lists, tuples, sets, deques and dicts."
    )


def unpack_value(value: Any, read: Callable[[str], torch.Tensor], device: torch.device | None = None) -> Any:
    """The inverse of `pack_value`. Tensors that were on an accelerator go to `device`."""

    def unpack(item: Any) -> Any:
        return unpack_value(item, read, device)

    if isinstance(value, list):
        return list(map(unpack, value))
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        tensor = read(value["$tensor"])
        return tensor if value.get("on_host", True) else tensor.to(device)
    if "$numpy" in value:
        array = np.ndarray(value["shape"], value["dtype"], read(value["$numpy"]).numpy().data).copy()
        return array[()] if value["scalar"] else array
    if "$bytes" in value:
        return base64.b64decode(value["$bytes"])
    if "$deque" in value:
        return deque(unpack(value["$deque"]), value["maxlen"])
    for tag, container in (CONTAINERS | MAPPINGS).items():
        if tag in value:
            return container(unpack(value[tag]))
    return {key: unpack(item) for key, item in value.items()}  # as version 1 wrote a mapping
