"""The method and the audit as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from coteach import distributed, progress
from coteach.auditing.auditor import LabelAuditor
from coteach.auditing.index import FeatureIndex
from coteach.auditing.inputs import find_offset, remove_offset
from coteach.config.loading import load_settings
from coteach.errors import CoteachError
from coteach.training.fit import Labels, fit_networks
from coteach.training.modes import FrozenMode
from coteach.training.store import Store


class CoTeachingClassifier(ClassifierMixin, BaseEstimator):
    """A classifier for any feature matrix whose labels cannot be trusted.

    The parameters are the settings of the same names; None derives one from the data.

    Args:
        method: The training method, as in `coteach train --method`.
        forget_rate: The share of each batch that co-teaching rejects in stage 2.
        sigma: The scale of Nested Dropout's distribution over the number of kept channels.
        channels: The width of the hidden layer.
        epochs: The number of epochs in stage 1.
        learning_rate: The learning rate of stage 1.
        class_weight: A weight by class, or "balanced". It affects training but not the audit.
        random_state: An integer seed, a `numpy.random.RandomState`, or None.

    Attributes:
        classes_: The labels, in the order of the columns of `predict_proba`.
        p_wrong_: For each training row, the probability that its label is wrong.
        suspect_: The training rows to review, chosen for the best expected F1.
        suggested_: Each training row's label, or for a suspect the likeliest other one.
        noise_rate_: The estimated share of wrong labels.
        noise_interval_: That `estimate`, and the `low` and `high` rates that fit the data.
        informed_: False if the features do not predict the labels, so that none could be judged.
        k_star_: The number of channels used to predict.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        forget_rate: float | None = None,
        sigma: float | None = None,
        channels: int | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        class_weight: dict[Any, float] | str | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.forget_rate = forget_rate
        self.sigma = sigma
        self.channels = channels
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.class_weight = class_weight
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Audit the labels, and then train the networks.

        Args:
            X: An (N, D) matrix of features.
            y: N labels. An ordered pandas Categorical is audited as an ordinal scale.
            groups: N values. Rows with one value are never evidence for each other's labels.
            sample_weight: N non-negative weights, which affect training but not the audit.

        Returns:
            This estimator.

        Raises:
            ValueError: `X`, `y` or `sample_weight` fails scikit-learn's validation.
            CoteachError: A parameter is invalid, `y` has one class, or `groups` has one value.
        """
        categories: Any = getattr(y, "dtype", None)
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32, np.float16])
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if is_ordered := bool(getattr(categories, "ordered", False)):  # a pandas Categorical
            order = np.argsort(categories.categories.get_indexer(self.classes_))
            self.classes_, labels = self.classes_[order], np.argsort(order)[labels]
        if len(self.classes_) < 2:
            raise CoteachError("y has only one class; training needs at least two")
        parameters = self.get_params()
        state, class_weight = parameters.pop("random_state"), parameters.pop("class_weight")
        class_weights = (
            compute_class_weight(class_weight, classes=self.classes_, y=y) if class_weight else None
        )
        if sample_weight is not None:
            sample_weight = _check_sample_weight(sample_weight, X, ensure_non_negative=True)
        seed = state if isinstance(state, int) else check_random_state(state).randint(2**31 - 1)
        settings = load_settings(seed=seed % 2**31, **parameters)

        self.offset_ = find_offset(X)
        index = FeatureIndex.build(remove_offset(X, self.offset_))
        auditor = LabelAuditor(seed=settings.seed).fit(index, labels, groups, ordered=is_ordered)
        training_labels = Labels(
            class_count=len(self.classes_),
            training=labels,
            validation=labels[:0],
            groups=auditor.groups_,
            trusted=np.zeros(len(y), bool),
            auditor=auditor,
            class_weights=class_weights,
            sample_weights=sample_weight,
        )
        mode = FrozenMode(index.scaled, index.scaling)
        with progress.suppress_messages(), distributed.join_process_group("cpu"):
            model = fit_networks(mode, training_labels, settings, Store()).model
        # In double precision a row's output does not depend on the rest of its batch.
        self.model_ = model.double()
        self.k_star_ = model.k_star
        self.p_wrong_ = auditor.p_wrong_.astype(float)
        self.suggested_ = self.classes_[auditor.suggested_]
        self.suspect_ = auditor.suspect_
        self.noise_rate_, self.noise_interval_ = auditor.noise_rate_, auditor.noise_interval_
        self.informed_ = auditor.informed_
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict the probability of each class.

        Args:
            X: An (M, D) matrix with the columns that `fit` had.

        Returns:
            An (M, classes) matrix, with columns in the order of `classes_`.

        Raises:
            NotFittedError: `fit` has not been called.
            ValueError: `X` fails scikit-learn's validation.
        """
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=[np.float64, np.float32, np.float16])
        with torch.inference_mode():
            parts = [
                self.model_(
                    torch.tensor(remove_offset(X[i : i + 8192].astype(float), self.offset_))
                )
                for i in range(0, len(X), 8192)
            ]
        return torch.cat(parts).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class.

        Args:
            X: An (M, D) matrix with the columns that `fit` had.

        Returns:
            M values of `classes_`.

        Raises:
            NotFittedError: `fit` has not been called.
            ValueError: `X` fails scikit-learn's validation.
        """
        best = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[best])
