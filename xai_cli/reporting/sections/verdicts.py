"""Sentences on whether a ranking beat its baselines. Each rests on a stored paired test."""

from collections.abc import Mapping

import pandas as pd

from xai_cli.reporting.formatting import (
    VARIANT_ORDER,
    capitalize_first,
    format_count,
    format_percent,
    format_term,
    get_attribute_noun,
    get_row_noun,
    join_phrases,
    pluralize_noun,
)
from xai_cli.reporting.run_files import load_table
from xai_cli.reporting.section import Section, Topic
from xai_cli.reporting.sections.model_score import list_chance_labels
from xai_cli.storage.run_directory import Run

STANDINGS = {1: "better than", 0: "not clearly different from", -1: "worse than"}
_FIDELITY_LIMIT = (
    "Removal tests show only whether an explanation describes the model. An untrained model can pass them too, so "
    "they are no evidence that the model is right."
)
_MIN_ROW_COUNT = 6  # the fewest with which a sign test can be significant
_REPLACEMENT_PHRASES = {
    "uniform": "by random values",
    "marginal": "by values from the training data",
    "mean": "by the training mean",
}
_VERDICT_PHRASES = {
    1: "beats random order.",
    0: "did not clearly beat random order, so do not rely on it.",
    -1: "did worse than random order, so do not rely on it.",
}


def format_verdicts(verdicts: Mapping[str, int], prefix: str = "") -> str:
    """Return verdicts of 1, 0 or −1 by name as `better than a and b, and worse than c`, with `prefix` before names."""
    groups = {phrase: [name for name in verdicts if verdicts[name] == value] for value, phrase in STANDINGS.items()}
    return ", and ".join(f"{phrase} {prefix}{join_phrases(names)}" for phrase, names in groups.items() if names)


def _is_at_chance(run: Run) -> bool:
    chance_labels = list_chance_labels(run)
    return bool(chance_labels) and len(chance_labels) == len(run.record.get("labels", ()))


def describe_fidelity_limit(run: Run) -> str:
    """Return what a removal test does not show, which is more where the model is at chance on every label."""
    if _is_at_chance(run):
        return "An explanation of a model without skill says nothing about the outcome, however well it describes it."
    return _FIDELITY_LIMIT


def describe_spot_check(run: Run) -> list[str]:
    """Return the finding on the spot check of `explain-lrp`."""
    curves = load_table(run, "spot_check.csv")
    sentences = describe_rankings(run, curves, load_table(run, "spot_check_pairs.csv"), "in a quick check, ")
    if not sentences:
        return [
            "No explanation could be checked against random order. That needs a predicted label, and training data."
        ]
    return [f"{sentences[0]} {describe_fidelity_limit(run)}"]


def build_spot_check_sections(run: Run) -> list[Section]:
    """Return the section on the spot check, or none if the run has no such check."""
    text = (
        f"In a sample of {get_row_noun(run)}s, the {pluralize_noun(get_attribute_noun(run))} ranked highest were "
        "replaced by the training mean. A ranking that describes the model changes more predictions (flip_rate), and "
        f"lowers the output further, than random order does. {_FIDELITY_LIMIT} perturb-eval is the full test."
    )
    section = Section("A quick check", text, ["spot_check.csv", "spot_check_pairs.csv"], topic=Topic.CHECKS)
    return [section] if run.has("spot_check.csv") else []


def describe_rankings(run: Run, curves: pd.DataFrame, comparisons: pd.DataFrame, prefix: str = "") -> list[str]:
    """Return sentences on the main variant of `curves`, at the k of `comparisons`.

    Args:
        run: The run, for its nouns.
        curves: Like `perturbation.csv`.
        comparisons: Like `perturbation_pairs.csv`. It is empty for a format 1 run, which gets no verdict.
        prefix: Opens the first sentence.
    """
    variants = [] if curves.empty else [name for name in VARIANT_ORDER if (curves["ranking"] == name).any()]
    if not variants:
        return []
    variant, *other_variants = variants
    replacements = list(curves["replacement"].unique())
    k = (curves if comparisons.empty else comparisons)["k"].max()
    endpoints = curves[(curves["k"] == k) & (curves["replacement"] == replacements[0])]
    endpoints = endpoints.set_index("ranking")
    row_count = endpoints.at[variant, "rows"]
    noun = "explanation" if variant == "v3" else get_row_noun(run)
    subject = capitalize_first(f"{prefix}the {'per-label ' * (variant == 'v3')}ranking by relevance")
    evidence = (
        f"Replacing its top {format_count(k, get_attribute_noun(run))} "
        f"{_REPLACEMENT_PHRASES[replacements[0]]} {_describe_effect(run, curves, endpoints, variant)}, "
        f"on {format_count(row_count, noun)}."
    )
    if row_count < _MIN_ROW_COUNT:
        return [f"{subject} was tested on too few {noun}s to compare it with random order. {evidence}"]
    if comparisons.empty:
        return [f"{subject} has no paired comparison with random order in this run. {evidence}"]
    pairs = comparisons.set_index(["ranking", "baseline", "replacement"])
    verdicts = {_REPLACEMENT_PHRASES[name]: pairs.at[(variant, "random", name), "verdict"] for name in replacements}
    if _is_at_chance(run) and max(verdicts.values()) > 0:  # an untrained network earns that verdict too
        return [f"{subject} gets no verdict, because no label is clearly above chance. {evidence}"]
    if len(set(verdicts.values())) == 1:
        verdict = _VERDICT_PHRASES[next(iter(verdicts.values()))]
    else:
        verdict = f"has mixed results. It was {format_verdicts(verdicts, 'random order with replacement ')}."
    first_pairs = pairs.xs(replacements[0], level="replacement")
    sentences = [f"{subject} {verdict} {evidence}{_describe_gain(first_pairs.loc[variant, 'random'], noun)}"]
    details = []
    if len(rivals := first_pairs.loc[variant, "verdict"].drop("random")):
        details.append(f"{format_term(variant)} was {format_verdicts(rivals.rename(format_term).to_dict())}.")
    for value, phrase in STANDINGS.items():
        names = [format_term(name) for name in other_variants if first_pairs.at[(name, "random"), "verdict"] == value]
        if names:
            details.append(f"{join_phrases(names)} {'was' if len(names) == 1 else 'were'} {phrase} random order.")
    if details:
        sentences.append(f"With replacement {_REPLACEMENT_PHRASES[replacements[0]]}, {' '.join(details)}")
    return sentences


def _describe_effect(run: Run, curves: pd.DataFrame, endpoints: pd.DataFrame, variant: str) -> str:
    if run.record.get("kind") == "image":
        ranked, random = endpoints.loc[[variant, "random"], "output"]
        start = curves["output"].iloc[0]
        return f"took the labels' mean score from {start:.2f} to {ranked:.2f}, against {random:.2f} in random order"
    ranked, random = map(format_percent, endpoints.loc[[variant, "random"], "flip_rate"])
    return f"changed {ranked} of predictions, against {random} in random order"


def _describe_gain(comparison: pd.Series, noun: str) -> str:
    if pd.isna(comparison.low):
        return ""
    is_rate = comparison.measure != "output"
    gain, low, high = (f"{value * (100 if is_rate else 1):.2f}" for value in comparison[["gain", "low", "high"]])
    unit = " percentage points" if is_rate else ""
    return f" Compared {noun} by {noun}, its lead is {gain}{unit} (95% interval {low} to {high})."
