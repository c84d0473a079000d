"""Which samples train which model. The samples of one patient always stay together."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
lazy from skmultilearn.model_selection import IterativeStratification

from xai_cli.config.schema import SplitSection
from xai_cli.errors import InputError
from xai_cli.grouping import encode_groups

UNKNOWN = "unknown"
_BLOCK_SIZE = 1000  # iterative stratification takes quadratic time
_MIN_GROUPS = 3


@dataclass(frozen=True)
class Split:
    """The part and the fold of N samples.

    Attributes:
        names: (N,) `train`, `val`, `test`, `new`, or `unknown` where the model may have seen the sample.
        fold: (N,) the index of the model that holds the sample out, or -1.
        uses_final_model: Whether the model that was trained on all folds serves every sample.
    """

    names: np.ndarray
    fold: np.ndarray
    uses_final_model: bool = False

    @classmethod
    def from_names(cls, names: np.ndarray) -> Split:
        """Return the split that holds out the test samples or, if there are none, the validation samples."""
        held_out_name = "test" if (names == "test").any() else "val"
        return cls(names, np.where(names == held_out_name, 0, -1))

    @classmethod
    def create_unseen(cls, sample_count: int) -> Split:
        """Return the split that holds out every sample."""
        return cls(np.full(sample_count, "new", dtype=object), np.zeros(sample_count, dtype=int))

    @property
    def fold_count(self) -> int:
        return int(self.fold.max()) + 1

    @property
    def held_out(self) -> np.ndarray:
        """(N,) whether the sample is known to be unseen by the model that serves it."""
        return self.fold >= 0

    def get_training_indices(self, fold: int) -> np.ndarray:
        """Return the training samples of `fold`. The model after the last fold trains on all, and serves new data."""
        return np.flatnonzero(self.fold != fold if self.fold_count > 1 else self.names == "train")

    def list_training_indices(self) -> list[np.ndarray]:
        """Return the training samples of every model."""
        model_count = self.fold_count + 1 if self.fold_count > 1 else 1
        return [self.get_training_indices(fold) for fold in range(model_count)]

    def exclude_samples(self, mask: np.ndarray, name: str | None = None) -> Split:
        """Return this split with the samples in `mask` not held out and, if `name` is given, in that part."""
        names = self.names if name is None else np.where(mask, name, self.names)
        return replace(self, names=names, fold=np.where(mask, -1, self.fold))


def make_split(
    labels: np.ndarray,
    groups: np.ndarray | None,
    given_split: np.ndarray | None,
    settings: SplitSection,
    seed: int,
    max_folds: int,
) -> Split:
    """Return a stratified split that divides no group, or the validated `given_split` under `split.kind=auto`.

    Args:
        labels: (N, L) of 1, 0, or NaN for unknown.
        groups: (N,) the patient of each sample, or None.
        given_split: (N,) the data's own split, or None.
    """
    if settings.kind == "auto" and given_split is not None:
        return _validate_given_split(given_split, groups)
    group_indices = encode_groups(groups, len(labels))
    group_count = len(np.unique(group_indices))
    fold_count = {"loo": group_count, "kfold": settings.folds}.get(settings.kind, 2)
    if group_count < max(fold_count, _MIN_GROUPS):
        raise InputError(f"{group_count} rows or patients are too few to split. Add data, or lower split.folds.")
    if fold_count > max_folds:
        raise InputError(f"The split asks for {fold_count:,} models. Use split.kind=kfold, or raise limits.models.")
    if settings.kind in ("auto", "holdout"):
        parts = stratify_groups(labels, group_indices, [1 - settings.test_fraction, settings.test_fraction], seed)
        return Split.from_names(np.where(parts == 1, "test", "train").astype(object))
    folds = stratify_groups(labels, group_indices, [1 / fold_count] * fold_count, seed)
    return Split(np.full(len(labels), "test", dtype=object), folds)


def _validate_given_split(names: np.ndarray, groups: np.ndarray | None) -> Split:
    split = Split.from_names(names)
    if not split.held_out.any() or not (names == "train").any():
        raise InputError("The data's own split lacks training or test rows. Set split.kind=holdout to make one.")
    group_indices = encode_groups(groups, len(names))
    divided_groups = np.intersect1d(group_indices[names == "train"], group_indices[split.held_out])
    if groups is not None and len(divided_groups):
        others = f", as do {len(divided_groups) - 1:,} more" if len(divided_groups) > 1 else ""
        patient = str(groups[group_indices == divided_groups[0]][0])
        raise InputError(
            f"Patient {patient!r} has rows on both sides of the data's own split{others}. "
            "Set split.kind=holdout to split by patient, data.group=none if these are not patients, "
            "or data.same_patients=false if data.test_path numbers its patients anew."
        )
    return split


def stratify_groups(labels: np.ndarray, groups: np.ndarray, shares: list[float], seed: int) -> np.ndarray:
    """Return the index in `shares` of each sample's part, by iterative stratification (Sechidis et al. 2011)."""
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    group_count = len(unique_groups)
    if group_count == len(shares):
        return group_indices
    has_label = np.zeros((group_count, labels.shape[1] + 1), dtype=bool)
    sample_positions, label_positions = np.nonzero(labels == 1)
    has_label[group_indices[sample_positions], label_positions] = True
    has_label[:, -1] = ~has_label.any(1)
    generator = np.random.default_rng(seed)
    order = generator.permutation(group_count)
    # A rare label that is spread over many blocks would be rounded the same way in each, so its groups stay adjacent.
    has_label = has_label[:, np.argsort(has_label.sum(0), kind="stable")]
    order = order[np.argsort(has_label.argmax(1)[order], kind="stable")]
    parts = np.empty(group_count, dtype=int)
    if (has_label.sum(1) == 1).all():  # weighted round robin suffices for classes, and avoids the library's import
        deadlines = [(np.arange(group_count) + 0.5) / share for share in shares]
        parts[order] = np.concatenate(deadlines).argsort(kind="stable")[:group_count] // group_count
    else:
        for block in np.array_split(order, max(1, group_count // max(_BLOCK_SIZE, 10 * len(shares)))):
            shuffled = generator.permutation(block)  # the larger share is filled first, so the order must be random
            parts[shuffled] = _stratify_block(has_label[shuffled], shares, seed)
    for empty_part in np.setdiff1d(np.arange(len(shares)), parts):
        parts[order[parts[order] == np.bincount(parts).argmax()][0]] = empty_part
    return parts[group_indices]


def _stratify_block(has_label: np.ndarray, shares: list[float], seed: int) -> np.ndarray:
    splitter = IterativeStratification(len(shares), order=1, sample_distribution_per_fold=shares)
    parts = np.empty(len(has_label), dtype=int)
    state = np.random.get_state()
    np.random.seed(seed)  # the library draws on the global generator, and its `random_state` argument raises
    try:
        for part, (_, indices) in enumerate(splitter.split(has_label, has_label)):
            parts[indices] = part
    finally:
        np.random.set_state(state)
    return parts


def sample_across_labels(indices: np.ndarray, labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a sorted, seeded sample of `count` of `indices` that takes each set of labels in turn."""
    if len(indices) <= count:
        return indices
    shuffled = np.random.default_rng(seed).permutation(indices)
    label_set_counts: Counter[bytes] = Counter()
    occurrences = []
    for index in shuffled:
        label_set = labels[index].tobytes()
        label_set_counts[label_set] += 1
        occurrences.append(label_set_counts[label_set])
    return np.sort(shuffled[np.argsort(occurrences, kind="stable")[:count]])


def sample_indices(indices: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a sorted, seeded, uniform sample of `count` of `indices`."""
    if len(indices) <= count:
        return indices
    return np.sort(np.random.default_rng(seed).choice(indices, count, replace=False))
