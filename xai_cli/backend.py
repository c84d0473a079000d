"""Every private torch call and global torch flag that the package uses, and the CPU kernels built on them."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_backends: Any = torch.backends  # the per-operator precision flags have no type stubs
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if _backends.mkldnn.is_available() else None
# With AVX2, oneDNN beats the MKL that torch uses only where one factor has few rows.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
# oneDNN compiles a kernel for each new shape, which takes about a millisecond.
_ONEDNN_MIN_MULTIPLICATIONS = 2**23
_ONEDNN_MIN_ROWS = 64
_ONEDNN_MIN_ELEMENTS = 2**19
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805

_CPU_PRECISION_FLAGS = (_backends.mkldnn.matmul, _backends.mkldnn.conv)
_GPU_PRECISION_FLAGS = (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn)
_FULL_PRECISION_SETTINGS = (
    *((flags, "fp32_precision", "ieee") for flags in (*_CPU_PRECISION_FLAGS, *_GPU_PRECISION_FLAGS)),
    (_backends.cudnn, "benchmark", False),
    (_backends.cudnn, "deterministic", True),
)


@contextmanager
def use_full_precision() -> Generator[None]:
    """Compute float32 in IEEE precision with deterministic kernels, and restore the caller's flags afterwards.

    By default a GPU convolves with a 10-bit mantissa, and `torch.set_float32_matmul_precision` lowers a CPU's too.
    """
    previous_values = [getattr(flags, name) for flags, name, _ in _FULL_PRECISION_SETTINGS]
    # torch raises unless its two older flags agree with the per-operator ones, so they are set as well.
    allowed_tf32 = _backends.cudnn.conv.fp32_precision == "tf32"
    matmul_precision = _get_matmul_precision()
    try:
        _backends.cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        for setting in _FULL_PRECISION_SETTINGS:
            setattr(*setting)
        yield
    finally:
        _backends.cudnn.allow_tf32 = allowed_tf32
        torch.set_float32_matmul_precision(matmul_precision)
        for (flags, name, _), value in zip(_FULL_PRECISION_SETTINGS, previous_values, strict=True):
            setattr(flags, name, value)


def _get_matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # only the per-operator flags were changed
        return "highest"


def can_lose_precision() -> bool:
    """Return whether float32 operators may run in a lower precision outside `use_full_precision`."""
    is_cpu_reduced = any(flags.fp32_precision not in ("none", "ieee") for flags in _CPU_PRECISION_FLAGS)
    return is_cpu_reduced or torch.cuda.is_initialized()


def get_view_base(tensor: Tensor) -> Tensor:
    """Return the tensor whose memory `tensor` is a view of, or `tensor` itself."""
    base = tensor._base
    return tensor if base is None else base


def compute_convolution_input_gradient(
    output_gradient: Tensor, input: Tensor, weight: Tensor, settings: Sequence[Sequence[int]], groups: int
) -> Tensor:
    """Apply the transpose of a convolution. `settings` holds its stride, padding and dilation.

    Only the shape and memory format of `input` are read. `torch.nn.grad` would lose a channels-last format.
    """
    return torch.ops.aten.convolution_backward(
        output_gradient, input, weight, None, *settings, False, [0], groups, (True, False, False)
    )[0]


def backpropagate_selu(output_gradient: Tensor, activations: Tensor) -> Tensor:
    """Return the gradient of a SELU's input from its outputs `activations`, in one kernel."""
    return torch.ops.aten.elu_backward(output_gradient, _SELU_ALPHA, _SELU_SCALE, 1, True, activations)


def backpropagate_relu(output_gradient: Tensor, activations: Tensor) -> Tensor:
    """Return the gradient of a ReLU's input from its outputs `activations`, in one kernel."""
    return torch.ops.aten.threshold_backward(output_gradient, activations, 0)


def _can_use_onednn(*tensors: Tensor) -> bool:
    return not torch.is_grad_enabled() and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, by oneDNN for large float32 inputs: on AMD with AVX-512 it is twice as fast as MKL."""
    if not _HAS_AVX512:
        return functional.linear(input, weight, bias)
    size = input.numel()
    is_large = size * weight.shape[0] >= _ONEDNN_MIN_MULTIPLICATIONS and size >= _ONEDNN_MIN_ROWS * weight.shape[-1]
    if is_large and _ONEDNN_LINEAR and weight.ndim == 2 and _can_use_onednn(input, weight):
        return _ONEDNN_LINEAR(input, weight, None if bias is None else bias.contiguous(), "none", [], "")
    return functional.linear(input, weight, bias)


def multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right.T`, for the products of a factorization, where `left` has few rows."""
    if _HAS_AVX2 and _ONEDNN_LINEAR and right.numel() >= _ONEDNN_MIN_ELEMENTS and _can_use_onednn(left, right):
        return _ONEDNN_LINEAR(left, right, None, "none", [], "")
    return left @ right.T


FAST_KERNELS: dict[Callable[..., Any], Callable[..., Any]] = {functional.linear: apply_linear}


class FastKernelMode(TorchFunctionMode):
    """A context in which the functions in `FAST_KERNELS` replace torch's."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return FAST_KERNELS.get(func, func)(*args, **(kwargs or {}))
