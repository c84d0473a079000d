"""A GPU simulated on the CPU: tensors report a CUDA device, and torch's rules for mixing devices are enforced.

It finds a tensor on the wrong device and counts transfers. It shows nothing about CUDA's kernels, precision or speed.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
DEVICE_COUNT = 2
# These read only the shape or the type of their other tensors, or copy between devices.
FOLLOW_FIRST_ARGUMENT = {"view_as", "expand_as", "reshape_as", "copy_", "tensor_split", "new_tensor"}
ACCEPT_ANY_DEVICES = {"grad", "backward", "__set__", "_has_compatible_shallow_copy_type", "result_type", "_parse_to"}
REFUSE_CPU_SCALARS = {"cat", "stack", "equal"}
MATRIX_PRODUCTS = {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "dot", "addmm", "einsum", "tensordot"}
HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
DYNAMIC_SHAPES = {"nonzero", "argwhere", "unique", "masked_select", "bincount"}


def get_storage(tensor):
    return torch.func.debug_unwrap(tensor).untyped_storage()


def get_device(tensor):
    return getattr(get_storage(tensor), "simulated_device", tensor.device)


def list_tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def assign_device(result, device):
    for tensor in list_tensors(result):
        if device.type == "cuda" and tensor.is_cpu:
            get_storage(tensor).simulated_device = device
    return result


def resolve_device(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


def require_one_device(name, tensors):
    """Return the device of `tensors`. As on a GPU, most operators accept a CPU scalar as a later argument."""
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    devices = {
        get_device(tensor)
        for index, tensor in enumerate(tensors)
        if tensor.ndim or get_device(tensor) != CPU or name in REFUSE_CPU_SCALARS or (is_in_place and index == 0)
    }
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors of `{name}` to be on the same device, but found {devices}")
    return devices.pop() if devices else CPU


class SimulatedGpu(TorchFunctionMode):
    """`synchronization_count` counts the calls at which the host would wait for the GPU."""

    synchronization_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.__name__
        if name == "__get__":
            return self.get_attribute(func, args[0])
        if name in ("to", "cuda", "cpu", "type_as"):
            return self.move_tensor(name, *args, **kwargs)
        if name in ACCEPT_ANY_DEVICES or func is torch.device:
            result = func(*args, **kwargs)
            if name == "grad":
                for gradient, source in zip(result, list_tensors(args[1]), strict=True):
                    assign_device(gradient, get_device(source))
            return result
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None:
            device = resolve_device(kwargs["device"])
            if name == "as_tensor" and isinstance(args[0], Tensor):
                return self.move_tensor("to", args[0], device, *args[1:], dtype=kwargs.get("dtype"))
            kwargs["device"] = CPU if device.type == "cuda" else device
            if name in ("tensor", "as_tensor") and device.type == "cuda":
                self.synchronization_count += 1
                return assign_device(func(*args, **kwargs).clone(), device)
        else:
            device = self.infer_device(name, args, kwargs)
        if device.type == "cuda":
            self.check_call(name, args, kwargs)
        return assign_device(func(*args, **kwargs), device)

    def get_attribute(self, getter, tensor):
        device = get_device(tensor)
        attributes = {"device": device, "is_cpu": device.type == "cpu", "is_cuda": device.type == "cuda"}
        name = getattr(getter.__self__, "__name__", "")
        return attributes[name] if name in attributes else assign_device(getter(tensor), device)

    def move_tensor(self, name, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        source = get_device(tensor)
        device, dtype = {"cpu": CPU, "cuda": "cuda"}.get(name, source), tensor.dtype
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Tensor):
                device, dtype = get_device(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif argument is not None and not isinstance(argument, bool):
                device = argument
        device = resolve_device(device)
        self.synchronization_count += device != source and not kwargs.get("non_blocking")
        actual_device = CPU if device.type == "cuda" else device
        moved = tensor.to(actual_device, dtype, copy=copy or device != source, memory_format=memory_format)
        return assign_device(moved, device)

    def infer_device(self, name, args, kwargs):
        tensors = list_tensors(args, kwargs)
        if name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor):
            return CPU
        if name in FOLLOW_FIRST_ARGUMENT:
            return get_device(tensors[0])
        if name in ("__getitem__", "__setitem__"):
            # Indices may stay on the CPU, and a slice may be assigned from any device.
            indices = [index for index in list_tensors(args[1]) if index.ndim]
            has_index_array = indices or any(hasattr(index, "__len__") for index in tree_leaves(args[1]))
            values = list_tensors(args[2:]) if has_index_array else []
            require_one_device(name, [args[0], *(index for index in indices if get_device(index) != CPU), *values])
            return get_device(args[0])
        return require_one_device(name, tensors)

    def check_call(self, name, args, kwargs):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for the generator of `{name}` but found 'cpu'")
        if name in MATRIX_PRODUCTS and not list_tensors(args)[0].is_floating_point():
            raise NotImplementedError(f"`{name}` is not implemented for integers on CUDA")
        # A mask is read to find the result's shape, and indices on the CPU are copied by a blocking transfer.
        indices = list_tensors(args[1]) if name == "__getitem__" else []
        self.synchronization_count += (
            name in HOST_READS
            or name in DYNAMIC_SHAPES
            or any(index.dtype == torch.bool or (index.ndim and get_device(index) == CPU) for index in indices)
        )


@contextmanager
def simulate_gpu():
    """Make `device=auto` choose the simulated GPU, in this thread."""
    results = {"is_available": True, "device_count": DEVICE_COUNT, "is_bf16_supported": False, "synchronize": None}
    with ExitStack() as stack:
        for name, result in results.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, result=result, **__: result))
        yield stack.enter_context(SimulatedGpu())
