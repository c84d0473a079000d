"""Sentences on the explanations, the concepts, and how they were evaluated."""

from collections.abc import Iterator

from xai_cli.config.schema import Config
from xai_cli.preset_names import GAMMA_DECAY, parse_preset_name
from xai_cli.reporting.formatting import (
    VARIANTS,
    format_count,
    format_term,
    get_attribute_noun,
    get_row_noun,
    join_phrases,
    pluralize_noun,
)
from xai_cli.reporting.methods_text.citations import add_citation
from xai_cli.reporting.run_files import load_table
from xai_cli.storage.run_directory import Run

_REPLACEMENT_PHRASES = {
    "uniform": "uniform draws from their range",
    "marginal": "draws from their distribution",
    "mean": "their mean",
}
_SCORECARD_PHRASES = {
    "srg": "symmetric relevance gain [@srg]",
    "road": "ROAD [@road]",
    "locali": "the share of relevance inside the masks",
    "random": "their change under cascading weight randomisation",
}
_GAMMA_BOX = "the bounded rule on pixels, γ = {gamma} in the other layers, and the ε rule in the classifier"
_FEED_FORWARD = "the γ rule in convolutions, γ = {gamma} in feed-forward layers, and the ε rule elsewhere"
_LATTICE = ", and maps were smoothed to remove the grid pattern of strided layers"
_BLOCKWISE = "half of each map taken from the relevance after each residual block, less any register tokens, "
_DECAY = f"each hidden layer's γ scaled to fall {GAMMA_DECAY}-fold with depth, around the value given here, "
_PRESET_PHRASES = {
    "gamma-box": _GAMMA_BOX + _LATTICE,
    "residual-gamma-box": f"residual sums shared among the terms with their sign, {_GAMMA_BOX}{_LATTICE}",
    "cp-lrp": f"attention weights held constant, {_FEED_FORWARD}{_LATTICE}",
    "attn-lrp": f"AttnLRP [@attn-lrp] in attention, {_FEED_FORWARD}{_LATTICE}",
}
_SUPERVISION_PHRASES = {
    "none": "without supervision",
    "labels": "supervised by the images' labels",
    "masks": "supervised by the masks",
    "model": "steered by the classifier's own evidence",
}


def iter_relevance_sentences(run: Run, config: Config) -> Iterator[str]:
    """Yield the rule, the reference and the variants, if the run explains anything."""
    if not (settings := run.record.get("lrp")):
        return
    opening = "Predictions were explained by layer-wise relevance propagation [@lrp]"
    rule = settings.get("rule", "")
    if reference_count := settings.get("references"):
        source = "training data" if settings.get("reference_source") == "training" else "given data"
        yield (
            f"{opening}, measured against {format_count(reference_count, 'synthetic reference row')} that summarise "
            f"the {source} (the rescale rule [@deeplift])."
        )
    else:
        numbers = {"α": config.lrp.alpha, "β": config.lrp.beta, "γ": config.lrp.gamma, "ε": config.lrp.epsilon}
        details = [f"{symbol} = {value:g}" for symbol, value in numbers.items() if value is not None]
        details += [f"{name} in layers {pattern}" for pattern, name in config.lrp.layers.items()]
        if config.lrp.attention:
            details.append(f"{config.lrp.attention} in attention [@attn-lrp]")
        yield f"{opening} with {_describe_rule(rule)} ({', '.join(details)})."
    if not (candidates := load_table(run, "rule_selection.csv")).empty:
        yield (
            f"The rule was chosen among {len(candidates)} candidates by symmetric relevance gain [@srg] on "
            f"{format_count(candidates['images'].max(), 'training image')}."
        )
    variants = [f"{VARIANTS[name]} ({format_term(name)})" for name in settings.get("variants", [])]
    yield f"The explanations were of {join_phrases(variants)} [@multi-label-lrp]."
    if run.has("ranking.csv"):
        yield "Attributes were ranked by their mean absolute relevance for each label."


def _describe_rule(rule: str) -> str:
    """Return a rule's name, or a preset's name and content."""
    preset = parse_preset_name(rule)
    if not preset or not preset.gamma or preset.family not in _PRESET_PHRASES:
        return f"the rule setting {rule}"
    blockwise = _BLOCKWISE if preset.is_blockwise else ""
    decay = _DECAY if preset.is_decaying else ""
    return f"the preset {rule}: {blockwise}{decay}{_PRESET_PHRASES[preset.family].format(gamma=preset.gamma)}"


def iter_evaluation_sentences(run: Run) -> Iterator[str]:
    """Yield the tests of the explanations whose tables the run has."""
    if not (curves := load_table(run, "perturbation.csv")).empty:
        replacements = join_phrases(_REPLACEMENT_PHRASES[name] for name in curves["replacement"].unique())
        rivals = [add_citation(format_term(name), name) for name in curves["ranking"].unique() if name not in VARIANTS]
        yield (
            f"Faithfulness was tested on {format_count(curves['rows'].max(), get_row_noun(run))} by replacing up to "
            f"{curves['k'].max()} top-ranked {pluralize_noun(get_attribute_noun(run))} with {replacements}, "
            f"in comparison with {join_phrases(rivals, len(rivals))}."
        )
    if not (scorecard := load_table(run, "scorecard.csv")).empty:
        methods = [add_citation(format_term(name), name) for name in scorecard["method"].unique()]
        metrics = [
            phrase for part, phrase in _SCORECARD_PHRASES.items() if scorecard["metric"].str.contains(part).any()
        ]
        yield f"The maps of {join_phrases(methods, len(methods))} were scored by {join_phrases(metrics)}."
    if run.has("continuity.csv"):
        yield (
            f"Continuity was the largest ratio, over pairs of {get_row_noun(run)}s, of the normalised Spearman "
            "footrule between their rankings to the Euclidean distance between their inputs [@multi-label-lrp]."
        )


def iter_concept_sentences(run: Run) -> Iterator[str]:
    """Yield each concept method with its layers and its number of concepts."""
    settings = run.record.get("concepts", {})
    for method, count in settings.get("k", {}).items():
        opening = f"{add_citation(format_term(method), method)} extracted {format_count(count, 'concept')}"
        if method == "nmfx":
            supervision = _SUPERVISION_PHRASES.get(settings.get("supervision", "none"), "")
            yield f"{opening} from the training images' activations in layer {settings.get('layer')}, {supervision}."
        else:
            yield f"{opening} from layers {join_phrases(settings.get('layers', []), 10)}."
    if run.has("k_choice.csv"):
        yield "The number of concepts was chosen on a validation part of the training images."
    if run.has("concept_classes.csv"):
        yield "A concept's link to a class was the AUROC of its mean activation on held-out images."
    if run.has("interventions.csv"):
        yield "Its effect was the change in held-out predictions when it was removed from, or inserted into, images."
