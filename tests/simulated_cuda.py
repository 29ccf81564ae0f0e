"""A `cuda` device that needs no GPU, and raises where CUDA would for a misplaced tensor.

Unlike fake or meta tensors, its tensors have values, so data-dependent code such as decoding runs.
"""

from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# These accept tensors on any devices, and their result is on the device of the first.
_CROSS_DEVICE_FUNCTIONS = {
    *("copy_", "view_as", "expand_as", "reshape_as", "__set__", "__deepcopy__"),
    "_has_compatible_shallow_copy_type",
}


class DevicePlacementError(Exception):
    pass


class SimulatedCuda(TorchFunctionMode):
    """Computes on the CPU, and records which storages would be on the GPU.

    Operations inside a backward pass are not checked, and autocast has no effect.
    """

    def __init__(self):
        super().__init__()
        self.cuda_storages = WeakSet()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and self._is_cuda(args[0]):
            attributes = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
            if (attribute := getattr(function.__self__, "__name__", None)) in attributes:
                return attributes[attribute]
        if name in ("to", "type_as", "cpu", "cuda"):
            return self._transfer(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name == "_parse_to":
            return function(*args, **kwargs)
        if device := kwargs.get("device"):
            is_cuda = torch.device(device).type == "cuda"
            kwargs["device"] = "cpu" if is_cuda else device
        else:
            is_cuda = self._check_placement(name, args, kwargs)
        if is_cuda and kwargs.get("generator"):
            raise DevicePlacementError(f"{name} got a cpu generator for a cuda tensor")
        result = function(*args, **kwargs)
        if name in ("as_tensor", "asarray") and is_cuda != self._is_cuda(args[0]):
            result = result.clone()
        if is_cuda:
            self.cuda_storages.update(tensor.untyped_storage() for tensor in _list_tensors(result))
        return result

    def _is_cuda(self, value):
        return isinstance(value, Tensor) and value.untyped_storage() in self.cuda_storages

    def _transfer(self, name, tensor, *args, copy=False, **kwargs):
        is_cuda, device, dtype = name == "cuda", None, None
        if name in ("to", "type_as"):
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            is_cuda = device.type == "cuda" if device else self._is_cuda(tensor)
            is_cuda |= any(map(self._is_cuda, args))
        copy |= is_cuda != self._is_cuda(tensor)
        result = tensor.to("cpu" if is_cuda else device, dtype, copy=copy)
        if is_cuda:
            self.cuda_storages.add(result.untyped_storage())
        return result

    def _check_placement(self, name, args, kwargs):
        """Return whether the result is on the GPU."""
        tensors = _list_tensors((args, kwargs))
        if not any(map(self._is_cuda, tensors)):
            return False
        if name in ("numpy", "__array__"):
            raise DevicePlacementError(f"{name} got a cuda tensor")
        if name in _CROSS_DEVICE_FUNCTIONS or name.startswith("new_"):
            return self._is_cuda(args[0])
        if name in ("__getitem__", "__setitem__"):
            target, index, *values = args
            is_basic = not any(isinstance(item, list | Tensor) for item in _to_tuple(index))
            if is_basic:  # Assignment to a slice is a `copy_`.
                return self._is_cuda(target)
            if self._is_cuda(target):  # A cuda tensor accepts cpu indices, but not the reverse.
                tensors = _list_tensors(values)
        # A zero-dimensional cpu tensor counts as a Python number.
        if any(tensor.ndim and not self._is_cuda(tensor) for tensor in tensors):
            raise DevicePlacementError(f"{name} got tensors on both cuda and cpu")
        return True


def _list_tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _to_tuple(index):
    return index if isinstance(index, tuple) else (index,)
