"""The interface that NMFx, ECLAD and Oramas share, so that one evaluation serves all three.

Each method has an *estimator*, which knows only activations, and a `Concepts` subclass that binds it to a model.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xai_cli.concepts.feature_extraction import FeatureExtractor, MemoryStore
from xai_cli.concepts.problem import ConceptProblem
from xai_cli.concepts.split_model import SplitModel
from xai_cli.concepts.steering import Steering
from xai_cli.tensors import split_indices

_BATCH_BYTES = 2**22


@dataclass(frozen=True)
class Calibration:
    """What is chosen on training images once K concepts are fitted. Field names are the saved tensors' names.

    Attributes:
        scale: (K,) the map value at which each concept is drawn at full strength.
        class_of: (K,) the class whose images each concept dominates most often.
        stability: (K,) the cosine between each concept's matches in fits on two halves of the patients.
        locator: (K,) the combination of concepts that localises the masks best.
        fixed_map: The mean training mask.
        thresholds: (2,) the thresholds for IoU of the locator's map and of `fixed_map`.
    """

    scale: Tensor | None = None
    class_of: Tensor | None = None
    stability: Tensor | None = None
    locator: Tensor | None = None
    fixed_map: Tensor | None = None
    thresholds: Tensor | None = None


@dataclass(frozen=True)
class Concepts(ABC):
    """K fitted concepts of `model`. Their maps never read an image's label.

    Attributes:
        model: The network and its images.
        estimator: The method's fitted parameters: a dataclass of tensors that has `directions` (K, features).
        calibration: The choices that evaluation and drawing need.
        steering: The classifier's evidence, if it steered the fit.
    """

    estimator_type: ClassVar[type]
    default_count: ClassVar[int | None] = None  # None is one concept for each class

    model: SplitModel
    estimator: Any
    calibration: Calibration = Calibration()
    steering: Steering | None = None

    @staticmethod
    @abstractmethod
    def list_features(model: SplitModel) -> list[str]:
        """Return the names of the features that the method reads."""

    @classmethod
    @abstractmethod
    def fit(
        cls, model: SplitModel, problem: ConceptProblem, indices: np.ndarray, k: int, steering: Steering | None = None
    ) -> Self:
        """Fit `k` concepts on the images at `indices`. Only NMFx can be steered."""

    @abstractmethod
    def compute_maps(self, indices: np.ndarray) -> Tensor:
        """Return non-negative maps (N, K, height, width)."""

    def compute_aligned_maps(self, indices: np.ndarray) -> Tensor:
        """Return maps (N, K, height, width) whose cells tile the image."""
        return self.compute_maps(indices)

    @property
    def directions(self) -> Tensor:
        """(K, features): the vectors that stability compares."""
        return self.estimator.directions

    @property
    def scale(self) -> Tensor:
        """(K,) on the CPU. A concept has one scale for all images, or an absent concept would look present."""
        return torch.ones(len(self)) if self.calibration.scale is None else self.calibration.scale.cpu()

    def __len__(self) -> int:
        return len(self.directions)

    def bind_images(self, images: Tensor) -> Self:
        """Return these concepts with `images` (N, channels, height, width) in place of the model's own."""
        source = self.model.extractor
        keys = list(map(str, range(len(images))))
        extractor = FeatureExtractor(source.feature_info, images.__getitem__, keys, MemoryStore(), source.precision)
        model = replace(self.model, extractor=extractor)
        extractor.extract_missing([*model.feature_names, *self.list_features(model)], np.arange(len(images)))
        # `replace` drops the evidence that is cached by image index.
        return replace(self, model=model, steering=self.steering and replace(self.steering))

    def iter_batches(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Split `indices` into batches whose features and maps fit in memory."""
        extractor = self.model.extractor
        feature_bytes = sum(map(extractor.count_bytes, self.list_features(self.model)))
        return split_indices(indices, _BATCH_BYTES // max(feature_bytes, len(self) * extractor.image_size.numel() // 4))

    def iter_images(self, indices: np.ndarray) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each image's index, activations (height, width, C) and maps (K, height, width)."""
        for batch in self.iter_batches(indices):
            yield from zip(batch.tolist(), self.model.load_activations(batch), self.compute_maps(batch), strict=True)

    def compute_masses(self, indices: np.ndarray) -> Tensor:
        """Return (N, K) on the CPU: the mean of each map."""
        return torch.cat([self.compute_maps(batch).flatten(2).mean(2) for batch in self.iter_batches(indices)]).cpu()

    def extract_parts(self, activations: Tensor, maps: Tensor, subsets: Tensor) -> Tensor:
        """Return (S, height, width, C): the part of one image's `activations` for each of `subsets` (S, K)."""
        return torch.tensordot(subsets, self._compute_coverage(activations, maps), 1)[..., None] * activations

    def insert_concepts(
        self, activations: Tensor, maps: Tensor, donor_activations: Tensor, donor_maps: Tensor
    ) -> Tensor:
        """Return (K, height, width, C): one image's `activations`, with each concept in turn taken from a donor."""
        coverage = self._compute_coverage(donor_activations, donor_maps)
        return torch.lerp(activations, donor_activations, coverage[..., None])

    def compute_scale(self, indices: np.ndarray) -> Tensor:
        """Return `Calibration.scale` for the training images at `indices`."""
        return torch.ones(len(self))

    def measure_fit(self, indices: np.ndarray) -> dict[str, float]:
        """Return the metrics that only this method has."""
        return {}

    def compute_class_scores(self, indices: np.ndarray, members: Tensor, classes: list[int]) -> dict[str, Tensor]:
        """Return the method's importances (K, classes) by name. `members` is boolean (N, classes)."""
        return {}

    def export_tensors(self) -> dict[str, Tensor]:
        """Return all parameters by their saved names, on the CPU."""
        parts = [part for part in (self.estimator, self.calibration, self.steering) if part]
        tensors = {field.name: getattr(part, field.name) for part in parts for field in fields(part) if field.init}
        return {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items() if tensor is not None}

    @classmethod
    def import_tensors(cls, model: SplitModel, tensors: Mapping[str, Tensor]) -> Self:
        """Bind the result of `export_tensors` to `model`."""

        def select_fields(part_type: type) -> dict[str, Tensor]:
            names = [field.name for field in fields(part_type) if field.name in tensors]
            return {name: tensors[name].to(model.extractor.device) for name in names}

        estimator = cls.estimator_type(**select_fields(cls.estimator_type))
        steering = Steering(**values) if (values := select_fields(Steering)) else None
        return cls(model, estimator, Calibration(**select_fields(Calibration)), steering)

    @staticmethod
    def _compute_coverage(activations: Tensor, maps: Tensor) -> Tensor:
        coverage = functional.adaptive_avg_pool2d(maps, (activations.shape[0], activations.shape[1]))
        return coverage / coverage.sum(0).clamp_min(1)
