import numpy as np
import pytest
from sklearn.base import is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import circuitmatch as cm
from circuitmatch.probes import StepProbe, probe_data, probe_groups, probe_layers


@pytest.mark.parametrize(
    ("label", "chance"),
    [
        (lambda x: x[:, 0] - 2 * x[:, 1], 0.0),
        (lambda x: x[:, 0] > 1, 0.5),
        (lambda x: x[:, :4].argmax(1), 0.25),
        (lambda x: x[:, :3] > 0, 0.5),
    ],
)
def test_a_probe_finds_what_is_there_and_only_that(label, chance):
    X, noise = np.random.default_rng(0).normal(size=(2, 2_000, 8))
    y = label(X)
    found, absent = (StepProbe().fit(x[::2], y[::2]).score(x[1::2], y[1::2]) for x in (X, noise))
    assert found > 0.9
    assert absent == pytest.approx(chance, abs=0.07)


def test_counts_are_stored_per_position_and_shuffled_weights_pass_too(trained, example):
    task = cm.tasks.get("bin_majority")
    table = probe_layers(
        trained("bin_majority"),
        example("bin_majority"),
        task.sample(600),
        task.sample(99, (51, 99)),
    )
    rows = table.query("step == 'C_1' and site == 'L0H0'").set_index("encoding")
    assert rows.score["per-position"] > 0.98 > rows.score["raw"]
    assert rows.control["per-position"] > 0.9
    assert rows.baseline["per-position"] < 0.2
    assert rows.transfer["per-position"] > 0.95


def test_pred_is_categorical_and_only_a_row_of_exists_is_readable(analysed):
    probes = analysed("unique_copy").probes.set_index(["step", "site", "encoding"])
    pred = probes.loc["PRED", "L0H0", "categorical"]
    assert pred.score > 0.8 and pred.control < 0.3
    assert probes.score["EXISTS", "L1H0", "row"] > 0.8
    assert probes.score["EXISTS", "L0H0", "row"] < 0.3


def test_probe_data_works_with_scikit_learn(trained, example):
    given = trained("unique_copy"), example("unique_copy"), cm.tasks.get("unique_copy").sample(120)
    X, y = probe_data(*given, step="PRED", site="L0H0")
    groups = probe_groups(*given, step="PRED")
    assert cross_val_score(StepProbe(), X, y, groups=groups, cv=GroupKFold(3)).min() > 0.8


@parametrize_with_checks([StepProbe(), StepProbe(kind="classifier"), StepProbe(kind="regressor")])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "label", [lambda x: x[:, 0], lambda x: np.where(x[:, 0] > 0, "up", "down")]
)
def test_a_probe_is_saved_loaded_and_piped(label, tmp_path):
    X = np.random.default_rng(0).normal(size=(200, 4))
    probe = StepProbe().fit(X, label(X))
    probe.save(tmp_path / "probe.npz")
    assert np.array_equal(StepProbe.load(tmp_path / "probe.npz").predict(X), probe.predict(X))
    assert probe.directions_.shape == (4, 1) and probe.directions_[0].abs() > 0.95
    assert cross_val_score(make_pipeline(StandardScaler(), StepProbe()), X, label(X)).min() > 0.85


def test_the_tags_follow_the_target_and_so_do_folds_and_scores():
    X = np.random.default_rng(0).normal(size=(300, 4))
    X = X[X[:, 0].argsort()]
    y = X[:, 0] > 1
    assert is_classifier(StepProbe().fit(X, y)) and is_regressor(StepProbe().fit(X, X[:, 0]))
    # Sorted like this, most unstratified folds have one class.
    assert cross_val_score(StepProbe(kind="classifier"), X, y, scoring="roc_auc").min() > 0.95
    grid = GridSearchCV(
        StepProbe(kind="regressor"), {"alpha": [1e-4, 10]}, cv=KFold(shuffle=True, random_state=0)
    )
    assert grid.fit(X, (10 * X[:, 0]).round().astype(int)).best_params_ == {"alpha": 1e-4}
    assert is_regressor(grid) and grid.best_score_ > 0.99


def test_any_expression_is_probed_with_no_program(trained, example):
    model, expression, text = trained("bin_majority"), "#[j <= i] Q_1", ["<bos> 1 0 1 <sep>"]
    for given in (
        {"program": expression},
        {"program": None, "step": expression},
        {"program": f"C := {expression}", "step": "C"},
        {"program": example("bin_majority"), "step": "C_1 + 0"},
    ):
        X, y = probe_data(model, batch=text, site="L0.post", **given)
        assert X.shape == (5, 16) and y.tolist() == [0, 1, 1, 2, 2]
    table = probe_layers(model, [expression, "Q_1"], cm.tasks.get("bin_majority").sample(60))
    assert table.query("step == 'Q_1' and site == 'embed'").score.item() == 1
    assert set(table.step) == {expression, "Q_1"}
    with pytest.raises(cm.CircuitMatchError, match="looks ahead"):
        probe_data(model, "#[j > i] Q_1", text, site="embed")
