"""The identity of samples, and the groups of them that no split may divide."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from xai_cli.grouping import find_component_roots

NO_KEY = 0
_MAX_CANDIDATES = 16  # for each sample and key, so that the search stays linear

type IndexPairs = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class SampleIdentity:
    """The content and the patient of N samples.

    Attributes:
        names: (N,) the names in the outputs.
        content_keys: (N,) uint64 digests of the decoded content.
        is_distinctive: (N,) whether equal content is beyond chance. It is not for a few coarse columns.
        similarity_keys: (N, B) uint64. An edited copy keeps one of a sample's keys.
        is_informative: (N, B) whether a shared similarity key is beyond chance.
        perceptual_hashes: (N, bytes) uint8, which confirm a shared similarity key. Tables have 0 bytes.
        max_hash_distance: The most bits by which the perceptual hashes of two copies differ.
        patient_ids: (N,) text, or None where the patient is unknown.
    """

    names: np.ndarray
    content_keys: np.ndarray
    is_distinctive: np.ndarray
    similarity_keys: np.ndarray
    is_informative: np.ndarray
    perceptual_hashes: np.ndarray
    max_hash_distance: int = 0
    patient_ids: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    def select_samples(self, indices: np.ndarray) -> SampleIdentity:
        """Return the identity of the samples at `indices`."""
        arrays = {name: value[indices] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return SampleIdentity(**arrays, max_hash_distance=self.max_hash_distance)

    def format_keys(self) -> np.ndarray:
        """Return a unique text key for each sample. The second of two equal samples ends in `-2`."""
        keys = pd.Series([f"{key:016x}" for key in self.content_keys.tolist()], dtype=object)
        occurrences = keys.groupby(self.content_keys).cumcount().to_numpy()
        repeated = np.flatnonzero(occurrences)
        keys.iloc[repeated] = [f"{keys[index]}-{occurrences[index] + 1}" for index in repeated]
        return keys.to_numpy()


def normalize_patient_ids(patient_ids: np.ndarray | None, sample_count: int) -> np.ndarray:
    """Return the IDs without what a spreadsheet changes: letter case, leading zeros and a trailing `.0`."""
    if patient_ids is None:
        return np.full(sample_count, None, dtype=object)
    codes, unique_ids = pd.factorize(patient_ids)
    normalized = [re.sub(r"^0*(\d+)(\.0+)?$", r"\1", str(value).strip().casefold()) or None for value in unique_ids]
    return np.array([*normalized, None], dtype=object)[codes]


def find_copies(samples: SampleIdentity, reference: SampleIdentity) -> IndexPairs:
    """Return the index pairs of `samples` and `reference` that have the same or nearly the same content."""
    distinctive_keys = np.where(reference.is_distinctive, reference.content_keys, NO_KEY)
    pairs = list(_join_keys(samples.content_keys, distinctive_keys))
    for keys, reference_keys in _iter_similarity_keys(samples, reference):
        for indices, reference_indices in _join_keys(keys, reference_keys):
            differing_bits = samples.perceptual_hashes[indices] ^ reference.perceptual_hashes[reference_indices]
            is_similar = np.bitwise_count(differing_bits).sum(1) <= samples.max_hash_distance
            pairs.append((indices[is_similar], reference_indices[is_similar]))
    return _concatenate_pairs(pairs)


def group_samples(samples: SampleIdentity, known_groups: np.ndarray | None) -> np.ndarray:
    """Return a group index for each sample, from 0 in order of appearance.

    A chain of shared patients, shared `known_groups` (such as DICOM studies) or copies makes one group.
    """
    pairs = [find_copies(samples, samples)]
    for values in (samples.patient_ids, known_groups):
        if values is not None:
            codes = pd.factorize(values)[0] + 1
            pairs += islice(_join_keys(codes, codes), 1)
    return pd.factorize(find_component_roots(len(samples), *_concatenate_pairs(pairs)))[0]


def _concatenate_pairs(pairs: list[IndexPairs]) -> IndexPairs:
    first, second = np.hstack([np.empty((2, 0), dtype=int), *pairs])
    return first, second


def _iter_similarity_keys(samples: SampleIdentity, reference: SampleIdentity) -> Iterator[IndexPairs]:
    yield from zip(samples.similarity_keys.T, (reference.similarity_keys * reference.is_informative).T, strict=True)
    if samples.perceptual_hashes.shape[1]:  # a shared file stem makes a candidate too, which the hashes must confirm
        stems = [PurePosixPath(name).stem.casefold() for name in (*samples.names, *reference.names)]
        codes = pd.factorize(np.array(stems, dtype=object))[0] + 1
        yield codes[: len(samples)], codes[len(samples) :] * reference.is_informative.all(1)


def _join_keys(keys: np.ndarray, reference_keys: np.ndarray) -> Iterator[IndexPairs]:
    """Yield the index pairs with equal keys: first each key's first reference, then its second, and so on."""
    order = np.argsort(reference_keys, kind="stable")
    sorted_keys = reference_keys[order]
    indices = np.flatnonzero(keys != NO_KEY)
    indices = indices[np.argsort(keys[indices], kind="stable")]  # sorted queries stay in the cache
    positions = sorted_keys.searchsorted(keys[indices])
    for _ in range(_MAX_CANDIDATES):
        is_match = (positions < len(order)) & (sorted_keys.take(positions, mode="clip") == keys[indices])
        if not is_match.any():
            return
        indices = indices[is_match]
        positions = positions[is_match]
        yield indices, order[positions]
        positions = positions + 1
