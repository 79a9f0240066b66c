"""A linear probe, as a scikit-learn estimator."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.linalg import orth
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, RegressorTags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from circuitmatch.arguments import checked
from circuitmatch.data.files import check_format, write_atomically
from circuitmatch.errors import InputError, brief
from circuitmatch.experiment.views import Labels
from circuitmatch.probes import linear
from circuitmatch.probes.linear import ALPHA, Target

Rows = Float[np.ndarray, "n d"]

FORMAT = 1

_FITTED = {"kind_", "coef_", "intercept_", "classes_", "n_features_in_", "feature_names_in_"}
_KINDS = {"auto": "", "classifier": "categorical", "regressor": "number"}
_CPU = torch.device("cpu")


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

    Its scikit-learn tags follow the target once it is fitted. scikit-learn chooses its folds
    before that, so give `kind="classifier"` to have them stratified, or `kind="regressor"` to read
    integers as numbers.

    `alpha` is the penalty on standardised inputs, per row. `X @ coef_.T + intercept_` is the
    decision function, so the rows of `coef_` are directions in the space of `X`.
    """

    def __init__(self, alpha: float = ALPHA, kind: str = "auto") -> None:
        self.alpha, self.kind = alpha, kind

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.target_tags.multi_output = self.kind != "classifier"
        if (kind := getattr(self, "kind_", self.kind)) in ("number", "regressor"):
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        elif kind != "auto":
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        return tags

    def fit(self, X: Rows, y: Labels) -> "StepProbe":
        """Fit to activations `X` and values `y`, as `probe_data` gives them."""
        if self.kind not in _KINDS:
            raise ValueError(f"kind is one of {', '.join(_KINDS)}, not {self.kind}")
        is_classifier, dtypes = self.kind == "classifier", (np.float64, np.float32)
        X, y = validate_data(self, X, y, multi_output=not is_classifier, dtype=dtypes)
        if is_classifier:
            check_classification_targets(y)
        target = Target(y, _CPU, "" if y.dtype == bool and is_classifier else _KINDS[self.kind])
        (probe,) = linear.fit(_tensor(X), [target], self.alpha)
        self.kind_ = target.kind
        self.coef_ = probe.weights.double().numpy().T
        self.intercept_ = probe.bias.numpy() - self.coef_ @ probe.centre.numpy()
        if target.classes is not None:
            self.classes_ = target.classes
        elif target.kind == "members":
            self.classes_ = np.arange(y.shape[1])
        elif y.ndim == 1:
            self.coef_, self.intercept_ = self.coef_[0], self.intercept_[0]
        return self

    @available_if(lambda probe: probe.kind != "regressor")
    def decision_function(self, X: Rows) -> Float[np.ndarray, "n *out"]:
        """Return a column a class.

        With `kind="classifier"`, two classes give scikit-learn's one.
        """
        values = self._decisions(X)
        is_binary = self.kind == "classifier" and len(self.classes_) == 2
        return values[:, 1] - values[:, 0] if is_binary else values

    def _decisions(self, X: Rows) -> Float[np.ndarray, "n *out"]:
        check_is_fitted(self)
        return validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_

    def predict(self, X: Rows) -> Labels:
        """Return the values that the activations stand for."""
        values = self._decisions(X)
        if self.kind_ in ("number", "members"):
            return values if self.kind_ == "number" else values > 0.5
        return self.classes_[values.argmax(1)]

    def score(self, X: Rows, y: Labels) -> float:
        """NaN where `y` does not vary, because no score would mean anything."""
        check_is_fitted(self)
        y = np.asarray(y)
        if not (y != y[:1]).any():
            return np.nan
        decisions = _tensor(self._decisions(X).reshape(len(y), -1))
        target = Target(y, _CPU, self.kind_, getattr(self, "classes_", None))
        return float(linear.score(decisions, target))

    @property
    def directions_(self) -> Float[torch.Tensor, "d rank"]:
        """Orthonormal columns that span `coef_`: `x @ D @ D.T` is the part of `x` that is read."""
        check_is_fitted(self)
        return torch.from_numpy(orth(np.atleast_2d(self.coef_).T, 1e-5)).float()

    @checked
    def save(self, path: str | Path) -> None:
        """Save it as a NumPy archive, which holds no code."""
        check_is_fitted(self)
        arrays = {name: np.asarray(x) for name, x in vars(self).items()}
        plain: dict[str, Any] = {
            k: np.array(x.tolist()) if x.dtype == object else x for k, x in arrays.items()
        }
        buffer = io.BytesIO()
        np.savez(buffer, format=FORMAT, **plain)
        write_atomically({Path(path): buffer.getvalue()})

    @classmethod
    def load(cls, path: str | Path) -> "StepProbe":
        """Read a probe that `save` wrote."""
        try:
            with np.load(path, allow_pickle=False) as file:
                stored = {name: x if x.ndim else x.item() for name, x in file.items()}
            version, probe = stored.pop("format"), cls(stored["alpha"], stored.get("kind", "auto"))
        except Exception as error:  # A damaged archive surfaces as almost any exception.
            raise InputError(f"cannot read the probe {path}: {brief(error)}") from None
        check_format(path, version, FORMAT)
        for name in stored.keys() & _FITTED:
            setattr(probe, name, stored[name])
        return probe


def _tensor(X: Rows) -> torch.Tensor:
    return torch.from_numpy(np.require(X, requirements=["C", "W"]))
