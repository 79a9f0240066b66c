"""A linear probe, as a scikit-learn estimator."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, validate_data

Rows = Float[np.ndarray, "n d"]
Labels = Shaped[np.ndarray, "n *member"]

METRICS = {
    "number": "R2",
    "boolean": "balanced accuracy",
    "categorical": "accuracy",
    "members": "AUC",
}


def kind_of(y: Labels) -> str:
    if y.dtype.kind == "f":
        return "number"
    if y.dtype == bool:
        return "boolean" if y.ndim == 1 else "members"
    return "categorical" if y.ndim == 1 else "number"


class StepProbe(BaseEstimator):
    """Reads a step from activations, in closed form. The type of `y` chooses how.

    | `y` | fit | `score` |
    |---|---|---|
    | floats, one or many | ridge | R², members weighted by variance |
    | one Boolean | linear discriminant, equal priors | balanced accuracy |
    | integers or strings | linear discriminant | top-1 accuracy |
    | many Booleans | ridge | mean AUC over members |

    A family of which one member is true belongs in the third row: probed member by member,
    it gets near-perfect accuracy by always answering false. A high score alone shows little,
    since untrained models pass probes too; `probe_layers` gives the controls.

    `alpha` is the penalty on standardised inputs, per row. `X @ coef_.T + intercept_` is the
    decision function, so the rows of `coef_` are directions in the space of `X`.
    """

    def __init__(self, alpha: float = 1e-4) -> None:
        self.alpha = alpha

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Rows, y: Labels) -> "StepProbe":
        X, y = validate_data(self, X, y, multi_output=True, dtype=np.float64)
        self.kind_ = kind_of(y)
        mean, scale = X.mean(0), X.std(0)
        # Scaling up a column that only varies by rounding would fit the rounding.
        scale[scale <= 1e-6 * (np.abs(mean) + scale.max())] = np.inf
        X = (X - mean) / scale
        if self.kind_ in ("number", "members"):
            ridge = Ridge(alpha=self.alpha * len(X), solver="cholesky").fit(X, y.astype(float))
            coef, intercept = ridge.coef_, ridge.intercept_
        else:
            coef, intercept = self._discriminant(X, y)
        self.coef_ = coef / scale
        self.intercept_ = intercept - self.coef_ @ mean
        return self

    def decision_function(self, X: Rows) -> Float[np.ndarray, "n *out"]:
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_

    def predict(self, X: Rows) -> Labels:
        values = self.decision_function(X)
        if self.kind_ in ("number", "members"):
            return values if self.kind_ == "number" else values > 0.5
        return self.classes_[values.argmax(1)]

    def score(self, X: Rows, y: Labels) -> float:
        """NaN where `y` does not vary, because no score would mean anything."""
        check_is_fitted(self)
        y = np.asarray(y)
        if not (y != y[:1]).any():
            return np.nan
        if self.kind_ == "members":
            return _mean_auc(self.decision_function(X), y)
        if self.kind_ == "number":
            return float(r2_score(y, self.predict(X), multioutput="variance_weighted"))
        right = self.predict(X) == y
        balanced = self.kind_ == "boolean"
        return float((right[y].mean() + right[~y].mean()) / 2 if balanced else right.mean())

    def _discriminant(
        self, X: Rows, y: Labels
    ) -> tuple[Float[np.ndarray, "class d"], Float[np.ndarray, "class"]]:
        """scikit-learn's version estimates a covariance per class, which is slow for hundreds."""
        self.classes_, label, sizes = np.unique(y, return_inverse=True, return_counts=True)
        means = csr_array((1 / sizes[label], (label, np.arange(len(X))))) @ X
        within = X - means[label]
        covariance = within.T @ within / len(X) + self.alpha * np.eye(X.shape[1])
        coef = np.linalg.solve(covariance, means.T).T
        prior = np.log(sizes / len(X)) if self.kind_ == "categorical" else 0
        return coef, prior - (coef * means).sum(1) / 2


def _mean_auc(values: Float[np.ndarray, "n member"], y: Bool[np.ndarray, "n member"]) -> float:
    """Members that do not vary are left out."""
    areas = []
    for value, true in zip(values.reshape(y.shape).T.copy(), y.T.copy(), strict=True):
        if true.any() and not true.all():
            others = np.sort(value[~true])
            below = sum(np.searchsorted(others, value[true], side) for side in ("left", "right"))
            areas.append(np.mean(below) / 2 / len(others))
    return float(np.mean(areas))
