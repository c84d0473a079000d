"""Fit and calibrate concepts, and choose their number and layer. Only training images are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from xai_cli.concepts.associations import score_dominant_concept
from xai_cli.concepts.base import Concepts
from xai_cli.concepts.eclad import Eclad
from xai_cli.concepts.importance import predict_from_concepts
from xai_cli.concepts.localization import choose_locator, score_localization
from xai_cli.concepts.nmfx import Nmfx
from xai_cli.concepts.oramas import Oramas
from xai_cli.concepts.problem import ConceptProblem
from xai_cli.concepts.sampling import subsample_indices
from xai_cli.concepts.split_model import SplitModel
from xai_cli.concepts.stability import assign_classes, measure_stability
from xai_cli.concepts.steering import Steering
from xai_cli.errors import InputError

METHODS: dict[str, type[Concepts]] = {"nmfx": Nmfx, "eclad": Eclad, "oramas": Oramas}
MIN_PATIENTS_FOR_SELECTION = 4
VALIDATION_FRACTION = 0.25

_MAX_CALIBRATION_IMAGES = 600
_MAX_SELECTION_IMAGES = 300
_MAX_DEFAULT_COUNT = 25
_STEERED_COUNTS = (4, 6, 8, 12, 16, 24)
_MAX_PREFERRED_COUNT = 12  # more concepts split one artefact among several, and are too many to review
_USABLE_PREDICTIONS_KEPT = 0.9
# Both are 0.05 above what held-out images should reach, since the validation set is small.
_MIN_PREDICTIONS_KEPT = 0.95
_MIN_STABILITY = 0.85
# An earlier layer costs a backward pass through the later ones for each image and target.
_MAX_TARGETS_FOR_EARLIER_LAYER = 4


@dataclass(frozen=True)
class ConceptFit:
    """Fitted `concepts`, with the table of `candidates` if any were compared, and the `criterion` that chose one."""

    concepts: Concepts
    candidates: pd.DataFrame | None = None
    criterion: str = ""


def fit_method(
    method: str,
    model: SplitModel,
    problem: ConceptProblem,
    counts: Sequence[int],
    validation_indices: np.ndarray,
    choose_layer: bool = False,
    calibrate: bool = True,
) -> ConceptFit:
    """Fit one method on `problem.training_indices`.

    Args:
        method: A key of `METHODS`.
        model: The network. Its features must have been extracted.
        problem: The images and settings.
        counts: The numbers of concepts to compare. If empty, the method's default.
        validation_indices: The training images on which candidates are scored. They are fitted on the others.
        choose_layer: Whether steered NMFx may use the stage before `model.layer`, if `counts` is empty.
        calibrate: Whether the result needs its `Calibration`.
    """
    concepts_type = METHODS[method]
    fit_final = partial(fit_concepts, concepts_type) if calibrate else concepts_type.fit
    is_steered = concepts_type is Nmfx and problem.supervision == "model"
    steering = Steering.fit(model, problem.training_indices) if is_steered else None
    is_search = is_steered and not counts and len(validation_indices) > 0
    if concepts_type is Oramas:
        counts = [len(problem.label_names)]
    elif not counts and not is_search:
        default_count = concepts_type.default_count or min(len(problem.class_names), _MAX_DEFAULT_COUNT) or 3
        counts = [max(default_count, 2)]
    if len(set(counts)) == 1:
        return ConceptFit(fit_final(model, problem, problem.training_indices, counts[0], steering))
    if not len(validation_indices):
        raise InputError("There are too few training images to compare values of concepts.k. Give one value.")
    fitting_indices = np.setdiff1d(problem.training_indices, validation_indices)
    if is_search:
        assert steering
        fitting_indices = subsample_indices(fitting_indices, _MAX_SELECTION_IMAGES)
        validation_indices = subsample_indices(validation_indices, _MAX_SELECTION_IMAGES)
        scored = list(_iterate_candidates(model, problem, fitting_indices, validation_indices, steering, choose_layer))
    else:
        fits = (fit_concepts(concepts_type, model, problem, fitting_indices, k, steering) for k in sorted(set(counts)))
        scored = [(fit, _score_candidate(fit, problem, validation_indices)) for fit in fits]
    table = pd.DataFrame([scores for _, scores in scored])
    best_index, criterion = _choose_candidate(table, problem, is_steered)
    best = scored[best_index][0]
    best.model.extractor.extract_missing(best.model.feature_names, np.arange(len(problem.labels)))
    concepts = fit_final(best.model, problem, problem.training_indices, len(best), best.steering)
    return ConceptFit(concepts, table.assign(chosen=table.index == best_index), criterion)


def fit_concepts(
    concepts_type: type[Concepts],
    model: SplitModel,
    problem: ConceptProblem,
    indices: np.ndarray,
    k: int,
    steering: Steering | None = None,
) -> Concepts:
    """Fit `k` concepts on the images at `indices`, with all of their `Calibration`."""
    concepts = calibrate_classes(concepts_type.fit(model, problem, indices, k, steering), problem, indices)
    scale = concepts.compute_scale(subsample_indices(indices, _MAX_CALIBRATION_IMAGES))
    calibration = replace(concepts.calibration, scale=scale, stability=measure_stability(concepts, problem, indices))
    concepts = replace(concepts, calibration=calibration)
    # The other methods' maps are ten times as slow to compute, and masks do not supervise them.
    is_nmfx = concepts_type is Nmfx
    masked_indices = subsample_indices(
        problem.select_masked_indices(indices), _MAX_CALIBRATION_IMAGES // (1 if is_nmfx else 10)
    )
    if problem.masks and len(masked_indices):
        allow_mixture = is_nmfx and problem.supervision == "masks"
        return replace(concepts, calibration=choose_locator(concepts, masked_indices, problem.masks, allow_mixture))
    return concepts


def calibrate_classes(concepts: Concepts, problem: ConceptProblem, indices: np.ndarray) -> Concepts:
    """Return `concepts` with `Calibration.class_of`, if images at `indices` have one class among several."""
    indices = subsample_indices(indices, _MAX_CALIBRATION_IMAGES)
    members = problem.members[indices]
    if len(problem.class_names) < 2 or not ((members == 1).sum(1) == 1).any():
        return concepts
    class_of = assign_classes(concepts.compute_masses(indices), members)
    return replace(concepts, calibration=replace(concepts.calibration, class_of=class_of))


def _score_candidate(concepts: Concepts, problem: ConceptProblem, indices: np.ndarray) -> dict[str, Any]:
    model = concepts.model
    scores: dict[str, Any] = {"k": len(concepts)} | concepts.measure_fit(indices)
    if concepts.calibration.stability is not None:
        scores["stability"] = float(concepts.calibration.stability.mean())
    if isinstance(concepts, Nmfx) and concepts.steering:
        predictions = model.predict_labels(model.compute_logits(indices)).cpu()
        scores["layer"] = model.layer
        scores["predictions_kept"] = float(
            (predict_from_concepts(concepts, indices) == predictions).all(1).float().mean()
        )
    if dominance := score_dominant_concept(concepts, problem, indices):
        scores["dominant_balanced_accuracy"] = dominance["value"]
    masked_indices = problem.select_masked_indices(indices)
    if problem.masks and concepts.calibration.locator is not None and len(masked_indices):
        localization = score_localization(concepts, masked_indices, problem.masks)[..., 0].mean(0)
        scores |= dict(zip(("pointing", "iou"), localization.tolist(), strict=True))
    return scores


def _iterate_candidates(
    model: SplitModel,
    problem: ConceptProblem,
    fitting_indices: np.ndarray,
    validation_indices: np.ndarray,
    steering: Steering,
    choose_layer: bool,
) -> Iterator[tuple[Concepts, dict[str, Any]]]:
    """Yield candidates of growing K, past the preferred counts only if needed; then, likewise, an earlier layer's."""
    max_count = Nmfx.get_max_count(model, len(fitting_indices))
    keeps_predictions = False
    # Fewer concepts than competing classes cannot keep the predictions of each.
    min_count = max(_STEERED_COUNTS[0], steering.evidence_targets.shape[1] * model.is_single_label)
    for k in sorted({k for k in (min_count, *_STEERED_COUNTS) if min_count <= k <= max_count}) or [max_count]:
        concepts = fit_concepts(Nmfx, model, replace(problem, masks=None), fitting_indices, k, steering)
        scores = _score_candidate(concepts, problem, validation_indices)
        yield concepts, scores
        keeps_predictions |= scores["predictions_kept"] >= _USABLE_PREDICTIONS_KEPT
        if keeps_predictions and k >= _MAX_PREFERRED_COUNT:
            break
    layer = model.extractor.feature_info.find_earlier_stage(model.layer)
    if (
        layer
        and choose_layer
        and not keeps_predictions
        and steering.evidence_targets.shape[1] <= _MAX_TARGETS_FOR_EARLIER_LAYER
    ):
        model = replace(model, layer=layer)
        indices = np.union1d(fitting_indices, validation_indices)
        model.extractor.extract_missing(model.feature_names, indices)
        yield from _iterate_candidates(
            model, problem, fitting_indices, validation_indices, Steering.fit(model, indices), False
        )


def _compute_margin(scores: Any) -> float:
    """Return the smaller ratio of a candidate's two scores to their minima, capped at 1."""
    stability = np.nan_to_num(scores.get("stability", 0))
    return min(scores["predictions_kept"] / _MIN_PREDICTIONS_KEPT, stability / _MIN_STABILITY, 1)


def _choose_candidate(table: pd.DataFrame, problem: ConceptProblem, is_steered: bool) -> tuple[int, str]:
    if is_steered:
        # The finest concepts that pass, since a small artefact is the last to get a concept of its own.
        margins = [_compute_margin(scores) for _, scores in table.iterrows()]
        # An earlier layer must pass: its concepts can be stable and yet keep no more than a constant prediction.
        is_last_layer = table["layer"] == table["layer"][0]
        margins = [
            margin if margin == 1 or is_last else -1 for margin, is_last in zip(margins, is_last_layer, strict=True)
        ]
        counts = table["k"].tolist()
        best_index = max(table.index, key=lambda index: (margins[index], counts[index] * (1 if margins[index] else -1)))
        return best_index, "predictions kept and stability"
    criteria = ["pointing"] * (problem.supervision == "masks") + ["dominant_balanced_accuracy", "stability", "k"]
    criterion = next(name for name in criteria if name in table)
    return int(table[criterion].argmax()), criterion
