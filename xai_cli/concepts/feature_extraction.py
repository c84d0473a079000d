"""A backbone's features for a set of images, computed once and then streamed from a store.

| Feature name | Shape for one image |
|---|---|
| `output` | The backbone's output |
| `map:LAYER` | (*spatial_shape, channels) |
| `prefix:LAYER` | (prefix tokens, channels) |
| `energy:LAYER` | (channels,): each channel's sum of squares |
| `input:LINEAR` | The input of an `nn.Linear` |
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from safetensors.numpy import load, save
from torch import Tensor
from torch.nn import functional

from xai_cli.backend import FastKernelMode
from xai_cli.concepts.feature_info import FeatureInfo
from xai_cli.errors import InputError
from xai_cli.tensors import find_layer, run_in_batches, split_indices
from xai_cli.tracing.outputs import make_logit_function

type ProgressFactory = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]

_CACHE_VERSION = 2
_MAX_MEMORY_BYTES = 2**29  # features beyond this are read from the store at each pass
_MIN_BFLOAT16_COSINE = 0.995
_HEADER_BYTES = 100
_ENTRIES_PER_RESERVATION = 100


class Store(Protocol):
    """Bytes by key, with a cap on their total size."""

    def __contains__(self, key: str) -> bool: ...
    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, content: bytes) -> None: ...
    def reserve_space(self, added_bytes: int, required_bytes: int, /) -> None: ...


class MemoryStore(dict[str, bytes]):
    """A `Store` in memory, with no cap."""

    put = dict.__setitem__

    def reserve_space(self, added_bytes: int, required_bytes: int) -> None:
        """Do nothing."""


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` computes in bfloat16 natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


class FeatureExtractor:
    """Computes, stores and loads features by name and image index.

    Args:
        feature_info: The backbone.
        load_images: From image indices to the backbone's input batch.
        keys: For each image, a string that identifies its content and preprocessing.
        store: Where features are kept.
        precision: "float32", "bfloat16" or "auto".
        show_progress: From a description and a total to a context that yields a function which advances the count.
    """

    def __init__(
        self,
        feature_info: FeatureInfo,
        load_images: Callable[[np.ndarray], Tensor],
        keys: Sequence[str],
        store: Store,
        precision: str = "float32",
        show_progress: ProgressFactory = lambda *_: nullcontext(lambda _: None),
    ) -> None:
        self.feature_info = feature_info
        self.load_images = load_images
        self.keys = keys
        self.store = store
        self.show_progress = show_progress
        example = feature_info.graph.input.tensor
        self.device = example.device
        self.image_size = example.shape[2:]
        self.batch_size = max(1, min(32, 4 * 224**2 // self.image_size.numel())) * (1 if example.is_cpu else 16)
        self.extracted_count = 0
        self._requested_precision = precision
        self._memory: dict[tuple[str, int], np.ndarray] = {}
        self._memory_bytes = 0
        self._reserved_bytes = 0

    @cached_property
    def precision(self) -> str:
        """The resolved precision: "auto" is bfloat16 only if that agrees with float32 on the first image."""
        if self._requested_precision != "auto":
            return self._requested_precision
        if not has_bfloat16(self.device):
            return "float32"

        def measure_agreement(index: int) -> Tensor:
            x = self.load_images(np.array([index]))
            names = [f"map:{self.feature_info.find_last_layer()}", "output"]
            exact, approximate = (self.compute_features(x, names, precision) for precision in ("float32", "bfloat16"))
            return torch.stack(
                [functional.cosine_similarity(exact[n].flatten(), approximate[n].flatten(), 0) for n in names]
            )

        cosines = self.load_or_compute("agreement", 0, measure_agreement)
        return "bfloat16" if cosines.min() >= _MIN_BFLOAT16_COSINE else "float32"

    def extract_missing(self, names: Sequence[str], indices: np.ndarray) -> None:
        """Put the features `names` of the images at `indices` in the store, in one pass through the backbone."""
        names = list(dict.fromkeys(names))
        keys = [[self._make_key(name, index, self.precision) for name in names] for index in indices]
        is_missing = np.array([[key not in self.store for key in row] for row in keys])
        if is_missing.any():
            byte_counts = np.array([self.count_bytes(name) for name in names])
            self.store.reserve_space(int((is_missing * byte_counts).sum()), int(byte_counts.sum()) * len(indices))
            missing_names = [name for name, column in zip(names, is_missing.T, strict=True) if column.any()]
            with self.show_progress("Extracting features", int(is_missing.any(1).sum())) as advance:
                self._extract_features(missing_names, indices[is_missing.any(1)], advance)

    def load_features(self, name: str, indices: np.ndarray) -> Tensor:
        """Return the feature `name` of the images at `indices`, stacked, in float32 on the backbone's device."""
        arrays = [self._load_array(name, int(index)) for index in indices]
        stacked = torch.empty(len(indices), *arrays[0].shape, pin_memory=self.device.type == "cuda")
        for row, array in zip(stacked, arrays, strict=True):
            row.copy_(torch.from_numpy(array))
        return stacked.to(self.device, non_blocking=self.device.type == "cuda")

    def load_or_compute(self, name: str, index: int, compute: Callable[[int], Tensor]) -> Tensor:
        """Return `compute(index)`, through the store. `name` identifies all inputs but the backbone and the image."""
        key = self._make_key(name, index, "")
        if (content := self.store.get(key)) is None:
            content = _serialize_tensor(compute(index).detach().cpu())
            if self._reserved_bytes < len(content):
                self._reserved_bytes = _ENTRIES_PER_RESERVATION * len(content)
                self.store.reserve_space(self._reserved_bytes, len(content))
            self._reserved_bytes -= len(content)
            self.store.put(key, content)
        return torch.from_numpy(load(content)[""]).to(self.device, torch.float32)

    def count_bytes(self, name: str) -> int:
        """Return the stored size of the feature `name` for one image."""
        kind, _, layer = name.partition(":")
        info = self.feature_info
        if kind == "output":
            return _HEADER_BYTES + 4 * info.graph.output.tensor.numel()
        if kind == "input":
            return _HEADER_BYTES + 4 * info.backbone.get_parameter(f"{layer}.weight").shape[1]
        shape = info.get_shape(layer)
        vector_count = info.get_layout(layer).prefix_token_count if kind == "prefix" else 1
        return _HEADER_BYTES + (2 * shape.numel() if kind == "map" else 4 * vector_count * shape[-1])

    def compute_features(self, x: Tensor, names: Sequence[str], precision: str | None = None) -> dict[str, Tensor]:
        """Return the features `names` of the input batch `x`, bypassing the store."""
        features: dict[str, Tensor] = {}
        info = self.feature_info

        def capture_feature(name: str, _module: object, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            kind, _, layer = name.partition(":")
            if kind == "input":
                values = inputs[0].flatten(1)
            else:
                layout = info.get_layout(layer)
                values = layout.get_prefix_tokens(output) if kind == "prefix" else layout.to_grid(output)
            values = values.to(torch.float32, copy=True)  # an in-place ReLU may follow
            features[name] = values.square().flatten(1, -2).sum(1) if kind == "energy" else values

        with ExitStack() as stack:
            for name in set(names) - {"output"}:
                module = find_layer(info.backbone, name.partition(":")[2])
                stack.enter_context(module.register_forward_hook(partial(capture_feature, name)))
            use_bfloat16 = (precision or self.precision) == "bfloat16"
            stack.enter_context(torch.autocast(self.device.type, torch.bfloat16, use_bfloat16))
            stack.enter_context(FastKernelMode())
            features["output"] = make_logit_function(info.backbone, info.graph)(x).float()
        return {name: features[name] for name in names}

    def _make_key(self, name: str, index: int, precision: str) -> str:
        text = f"{_CACHE_VERSION} {self.feature_info.fingerprint} {name} {precision} {self.keys[index]}"
        return hashlib.sha256(text.encode()).hexdigest()

    def _extract_features(
        self, names: list[str], indices: np.ndarray, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        precision = self.precision
        batches = list(split_indices(indices, self.batch_size))
        # Kernels are chosen by the batch size, so batches are padded to make features independent of their batch.
        inputs = (self.load_images(np.resize(batch, self.batch_size)) for batch in batches)

        def compute_slice(x: Tensor, rows: slice) -> dict[str, Tensor]:
            return self.compute_features(x[rows], names, precision)

        x = next(inputs)
        for batch in batches:
            parts = list(run_in_batches(partial(compute_slice, x), len(x), len(x)))
            x = next(inputs, x)  # decoded while a GPU is still computing `parts`
            for name in names:
                values = torch.cat([part[name] for part in parts]).cpu()
                if not np.isfinite(values.numpy().sum()):
                    raise InputError("The model gives NaN or infinity. Check its weights, model.mean and model.std.")
                for index, value in zip(batch, values, strict=False):
                    self.store.put(self._make_key(name, index, precision), _serialize_tensor(value))
            self.extracted_count += len(batch)
            advance(len(batch))

    def _load_array(self, name: str, index: int) -> np.ndarray:
        if (array := self._memory.get((name, index))) is not None:
            return array
        key = self._make_key(name, index, self.precision)
        while (content := self.store.get(key)) is None:  # damaged, or evicted by another process
            self._extract_features([name], np.array([index]))
        array = load(content)[""]
        if self._memory_bytes + array.nbytes <= _MAX_MEMORY_BYTES:
            self._memory[name, index] = array
            self._memory_bytes += array.nbytes
        return array


def _serialize_tensor(values: Tensor) -> bytes:
    """Serialise a CPU tensor. Maps are stored in float16 if its range holds them."""
    use_float16 = values.ndim > 2 and 1e-2 < values.abs().numpy().max() < 6e4
    return save({"": values.to(torch.float16 if use_float16 else torch.float32).contiguous().numpy()})
