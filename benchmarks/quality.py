"""The default table model beside forests, SVMs and boosting, and the ε rule beside integrated gradients."""

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.inputs import create_directory, load_matrices, locate_data, run_xai
from benchmarks.planted_effects import LABELS, generate_planted_table
from benchmarks.timing import measure_interleaved
from xai_cli import explain
from xai_cli.attribution.baselines import compute_integrated_gradients
from xai_cli.datasets.tables.scaling import apply_scaling
from xai_cli.models.mlp import Ensemble
from xai_cli.storage.files import get_config_directory

HAMMING_TARGETS = {"emotions": 0.194, "scene": 0.075, "yeast": 0.194, "cal500": 0.140}
SEEDS = range(3)
PLANTED_SEEDS = range(5)
PLANTED_TRAINING_ROWS = 2000


def compute_peer_scores(x, y, is_training, is_test):
    """Return the test scores of a random forest and of an SVM for each label. Above 0 means predicted."""
    preprocessor = make_pipeline(SimpleImputer(), StandardScaler()).fit(x[is_training])
    training_inputs = preprocessor.transform(x[is_training])
    test_inputs = preprocessor.transform(x[is_test])
    forest = RandomForestClassifier(300, random_state=0, n_jobs=-1).fit(training_inputs, y[is_training])
    by_class = zip(forest.predict_proba(test_inputs), forest.classes_, strict=True)
    forest_scores = [probabilities[:, -1] * classes[-1] - 0.5 for probabilities, classes in by_class]
    svm_scores = [
        SVC().fit(training_inputs, labels).decision_function(test_inputs)
        if labels.std()
        else np.full(len(test_inputs), labels[0] - 0.5)
        for labels in y[is_training].T
    ]
    return np.column_stack(forest_scores), np.column_stack(svm_scores)


def measure_accuracy():
    """Test Hamming loss on the official splits. Ours is the mean of three seeds."""
    locate_data("rumdr")
    for name, target in HAMMING_TARGETS.items():
        x, y, split = load_matrices(f"data.name={name}")
        runs = [run_xai("train-ml", f"data.name={name}", f"seed={seed}") for seed in SEEDS]
        ours = pd.DataFrame([run.record["results"] for run in runs]).mean()
        peers = compute_peer_scores(x, y, split == "train", split == "test")
        forest, svm = (((scores > 0) != y[split == "test"]).mean() for scores in peers)
        yield {
            "data": name,
            "ours": ours["hamming_loss"],
            "target": target,
            "random forest": forest,
            "SVMs": svm,
            "calibration slope": ours["calibration_slope"],
        }


def measure_myocardial():
    """Macro AUROC over five folds, and the pooled calibration slope, for three seeds."""
    settings = [
        str(get_config_directory() / "myocardial.yaml"),
        f"data.path={locate_data('myocardial/myocardial.csv')}",
    ]
    x, y, _ = load_matrices(*settings)
    for seed in SEEDS:
        run = run_xai("train-ml", *settings, f"seed={seed}")
        folds = pd.read_csv(run.path / "model" / "split.csv")["fold"].to_numpy()
        peer_scores = np.zeros((2, *y.shape))
        for fold in np.unique(folds):
            peer_scores[:, folds == fold] = compute_peer_scores(x, y, folds != fold, folds == fold)
        forest, svm = (roc_auc_score(y, scores) for scores in peer_scores)
        flagged_shares = (pd.read_csv(run.path / "predictions.csv").iloc[:, -y.shape[1] :] > 0).groupby(folds).mean()
        results = run.record["results"]
        yield {
            "seed": seed,
            "ours": results["macro_auroc"],
            "random forest": forest,
            "SVMs": svm,
            "calibration slope": results["calibration_slope"],
            "largest share flagged in a fold": flagged_shares.max(axis=None),
        }


def measure_planted_accuracy():
    """Test AUROC of each planted effect beside scikit-learn's boosting, as the mean of five generated tables."""
    records = []
    for seed in PLANTED_SEEDS:
        table = generate_planted_table(2 * PLANTED_TRAINING_ROWS, seed)
        training = slice(PLANTED_TRAINING_ROWS)
        test = slice(PLANTED_TRAINING_ROWS, None)
        frame = table.inputs.join(table.labels)
        directory = create_directory("planted")
        frame[training].to_csv(directory / "train.csv", index=False)
        frame[test].to_csv(directory / "test.csv", index=False)
        paths = [f"data.path={directory / 'train.csv'}", f"data.test_path={directory / 'test.csv'}"]
        run = run_xai("train-ml", *paths, f"data.labels=[{','.join(LABELS)}]", f"seed={seed}")
        ours = pd.read_csv(run.path / "labels.csv").set_index("label")["auroc"]
        for index, label in enumerate(LABELS):
            truth = table.labels[label]
            boosting = HistGradientBoostingClassifier(random_state=seed).fit(table.inputs[training], truth[training])
            peer = roc_auc_score(truth[test], boosting.decision_function(table.inputs[test]))
            ceiling = roc_auc_score(truth[test], table.logits[test, index])
            records.append(
                {
                    "label": label,
                    "ours": ours[label],
                    "boosting": peer,
                    "true logit": ceiling,
                    "share of seeds won": ours[label] >= peer,
                }
            )
    return pd.DataFrame(records).groupby("label", sort=False).mean().reset_index().to_dict("records")


def measure_faithfulness():
    """Flip rates at k = 5: V2's as a share of integrated gradients', and two rules' gains over random order."""
    locate_data("rumdr")
    for name in HAMMING_TARGETS:
        trained = run_xai("train-ml", f"data.name={name}").path
        epsilon, printed = (
            pd.read_csv(
                run_xai("perturb-eval", "lrp.variants=v2", f"lrp.rule={rule}", source=trained).path / "perturbation.csv"
            )
            .query("k == 5")
            .pivot(index="replacement", columns="ranking", values="flip_rate")
            for rule in ("epsilon", "weight-split")
        )
        weights = load_file(trained / "model" / "weights.safetensors")
        matrix, _, split = load_matrices(f"data.name={name}")
        model = Ensemble(weights, 0)
        x = torch.from_numpy(apply_scaling(matrix, np.flatnonzero(split == "test"), weights["scaling"][0].numpy()))
        seconds, peer_seconds = measure_interleaved(
            lambda model=model, x=x: explain(model, x),
            lambda model=model, x=x: compute_integrated_gradients(model, x, (model(x) > 0).float(), x.mean(0)),
        )
        gains = {
            f"gain, {rule}": rates["v2"]["uniform"] - rates["random"]["uniform"]
            for rule, rates in (("ε", epsilon), ("printed", printed))
        }
        yield {
            "data": name,
            **(epsilon["v2"] / epsilon["integrated-gradients"]),
            "times as fast": peer_seconds / seconds,
        } | gains


CASES = [measure_accuracy, measure_myocardial, measure_planted_accuracy, measure_faithfulness]
