import numpy as np
import pytest

from xai_cli.config.schema import SplitSection as Settings
from xai_cli.datasets.splits import make_split, sample_across_labels
from xai_cli.errors import InputError
from xai_cli.grouping import encode_groups


def generate_labels(rows, count=6):
    return (np.random.default_rng(0).random((rows, count)) < 0.5 / np.arange(1, count + 1)).astype("f4")


def create_split(y, groups=None, given=None, seed=0, max_folds=100, **settings):
    groups, given = (None if cells is None else np.array(cells, dtype=object) for cells in (groups, given))
    return make_split(y, groups, given, Settings(**settings), seed, max_folds)


def test_rows_without_a_patient_are_their_own_group():
    assert encode_groups(np.array(["b", None, "a", "b", None], dtype=object), 5).tolist() == [0, 1, 2, 0, 3]
    assert encode_groups(None, 3).tolist() == [0, 1, 2]


def test_holdout_is_stratified_and_seeded():
    y, state = generate_labels(600), np.random.get_state()[1].copy()
    first, again, other = (create_split(y, seed=seed, test_fraction=0.25).held_out for seed in (1, 1, 2))
    assert np.abs(y[first].sum(0) - y.sum(0) / 4).max() <= 4  # the first label's deviation at random is 5
    assert first.mean() == pytest.approx(0.25, abs=0.02)
    assert (first == again).all()
    assert (first & other).sum() < first.sum() / 2
    assert (np.random.get_state()[1] == state).all()


def test_rare_labels_reach_the_test_set_of_a_table_of_many_blocks():
    y = np.zeros((12_000, 20), dtype="f4")
    y[np.arange(240) * 50, np.arange(240) % 20] = 1
    assert y[create_split(y).held_out].sum(0).tolist() == [4] * 20


@pytest.mark.parametrize(("kind", "folds"), [("holdout", 1), ("kfold", 5), ("loo", 20)])
def test_a_patient_is_never_on_both_sides(kind, folds):
    patients = np.array([f"p{n % 20}" for n in range(70)])
    split = create_split(generate_labels(70), patients, kind=kind)
    assert split.fold_count == folds
    for model in range(folds):
        held, training = set(patients[split.fold == model]), set(patients[split.get_training_indices(model)])
        assert held and not held & training and len(held | training) == 20
    assert kind == "holdout" or len(split.list_training_indices()[-1]) == 70


def test_no_fold_is_empty():
    assert sorted(set(create_split(generate_labels(6), kind="kfold").fold)) == [0, 1, 2, 3, 4]
    assert create_split(generate_labels(4), test_fraction=0.01).held_out.sum() == 1


def test_the_given_split_must_not_divide_a_patient():
    given = ["train", "train", "test", "test"]
    assert create_split(generate_labels(4), ["a", None, "b", None], given).fold.tolist() == [-1, -1, 0, 0]
    with pytest.raises(InputError, match=r"'b'.*split\.kind=holdout.*data\.group=none"):
        create_split(generate_labels(4), list("abbc"), given)
    split = create_split(generate_labels(4), list("abbc"), given, kind="holdout")
    assert split.fold[1] == split.fold[2]


def test_impossible_splits():
    with pytest.raises(InputError, match="too few"):
        create_split(generate_labels(9), list("ababababa"))
    with pytest.raises(InputError, match=r"limits\.models"):
        create_split(generate_labels(9), kind="loo", max_folds=8)
    with pytest.raises(InputError, match="lacks training or test rows"):
        create_split(generate_labels(3), given=["train"] * 3)


def test_a_spread_sample_holds_each_set_of_labels():
    y = np.eye(3)[[0] * 50 + [1, 2]]
    assert y[sample_across_labels(np.arange(52), y, 4, seed=0)].sum(0).tolist() == [2, 1, 1]
