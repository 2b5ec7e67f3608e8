"""A site's step of `Evaluation`."""

from typing import Protocol

import numpy as np

from datasite.core.contribution import Contribution
from datasite.core.devices import device
from datasite.data.frames import Data
from datasite.features.encoding import FeatureEncoder
from datasite.models import metric_sums, networks
from datasite.models.cache import LastResultCache, TensorDataset
from datasite.models.networks import Parameters
from datasite.models.prediction import PredictiveDistribution, predict_distribution
from datasite.models.spec import ModelSpec
from datasite_crypto import Array


class _HasModel(Protocol):
    @property
    def model_spec(self) -> ModelSpec: ...


class EvaluationSite:
    """The one step of `Evaluation`, on every row whose target is known."""

    def __init__(
        self, spec: _HasModel, data: Data, custom_class: networks.ModelFactory | None = None
    ) -> None:
        model_spec = spec.model_spec
        self.model_spec, self.class_count = model_spec, len(model_spec.classes)
        self.encoder = FeatureEncoder(data, model_spec.variables)
        self.device = device()
        self.network = networks.build_network(model_spec, custom_class).to(self.device)
        self.has_target = ~self.encoder.get_missing_mask(model_spec.target)
        target = self.encoder[model_spec.target]
        self._has_unknown_class = (
            target == self.class_count if self.class_count else np.zeros(len(target), bool)
        )
        self.test_set = self.select_dataset(np.flatnonzero(self.has_target))
        self._prediction_cache = LastResultCache[PredictiveDistribution]()

    def select_dataset(self, row_indices: Array) -> TensorDataset:
        usable_rows = row_indices[~self._has_unknown_class[row_indices]]
        return TensorDataset(self.model_spec, self.encoder, usable_rows)

    def score(
        self, params: Parameters, scaling: Array, noise: Array, thresholds: Array
    ) -> Contribution:
        x, y = self.test_set.get_tensors(scaling)
        self.network.load_state_dict(params)
        # Later rounds change only `thresholds`.
        distribution = self._prediction_cache.get_or_compute(
            [scaling, noise, *params.values()],
            lambda: predict_distribution(self.network, self.model_spec, x, float(noise)),
        )
        predicted, targets = distribution.mean.numpy(), y.numpy()
        sums = metric_sums.sum_basic_metrics(predicted, targets)
        if self.class_count:
            sums |= metric_sums.sum_class_metrics(predicted, targets, thresholds)
        if self.class_count or self.model_spec.method:
            sums |= metric_sums.sum_uncertainty_metrics(distribution, targets)
        return Contribution(sum=sums | self.count_excluded_rows())

    def count_excluded_rows(self) -> dict[str, int]:
        return {
            "no_target": int((~self.has_target).sum()),
            "no_class": int(self._has_unknown_class.sum()),
        }
