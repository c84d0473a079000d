"""Group indices of samples: from patient IDs, and from links between samples."""

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd


def encode_groups(groups: ArrayLike | None, sample_count: int) -> np.ndarray:
    """Return an index for each patient, from 0 in order of appearance. A sample without one is a group alone."""
    if groups is None:
        return np.arange(sample_count)
    codes, patients = pd.factorize(np.asarray(groups))
    has_no_patient = codes < 0
    codes[has_no_patient] = len(patients) + np.arange(has_no_patient.sum())
    return pd.factorize(codes)[0]


def find_component_roots(node_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the lowest node of each node's connected component, for the edges from `first` to `second`.

    Importing SciPy's version takes half a second.
    """
    roots = np.arange(node_count)
    while (roots[first] != roots[second]).any():
        lowest = np.minimum(roots[first], roots[second])
        np.minimum.at(roots, np.maximum(roots[first], roots[second]), lowest)
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots
