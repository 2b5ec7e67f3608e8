"""A site's steps of `Training` with privacy: DP-SGD, and noisy sums before and after it.

Each argument is reshaped before it is combined with any row, so that whether a round fails depends
on the arguments alone. Every site has weight 1, since its row count is private too.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datasite.core.contribution import Contribution
from datasite.core.devices import device
from datasite.data.frames import Data
from datasite.features.encoding import FeatureEncoder
from datasite.features.splits import split_by_person
from datasite.features.variables import count_slots
from datasite.models import networks, prediction
from datasite.models.cache import LastResultCache, TensorDataset
from datasite.models.networks import Parameters
from datasite.plans.private_training.spec import PrivateTrainingSpec
from datasite.plans.training.local_steps import apply_gradients
from datasite.privacy import accounting, moments, noise, scoring
from datasite.privacy.gradients import GradientClipper
from datasite.privacy.people import PersonIndex, compute_row_ids
from datasite_crypto import Array


def split_private(spec: PrivateTrainingSpec, data: Data, encoder: FeatureEncoder) -> Array:
    """Return the test mask. It hashes each person's ID, so no other row affects the assignment."""
    ids = data[spec.person] if spec.person else compute_row_ids(spec.variables, encoder)
    return split_by_person(ids, spec.test_share, spec.seed)


def calibrate_training(spec: PrivateTrainingSpec) -> accounting.Mechanism:
    per_step = spec.rounds_per_step
    rounds = per_step["noisy_moments"] + per_step["noisy_train"] + spec.retries
    return accounting.calibrate(spec.privacy, spec.sample_rate, rounds * spec.batches_per_round)


def calibrate_scoring(spec: PrivateTrainingSpec) -> accounting.Mechanism:
    rounds = spec.rounds_per_step["noisy_score"] + spec.retries
    return accounting.calibrate(spec.privacy, 1.0, rounds)


class PrivateTrainingSite:
    def __init__(self, spec: PrivateTrainingSpec, data: Data) -> None:
        self._spec, model_spec = spec, spec.model_spec
        self._encoder = encoder = FeatureEncoder(data, spec.variables)
        self._class_count = len(model_spec.classes)
        usable = ~encoder.get_missing_mask(model_spec.target)
        if self._class_count:
            usable &= encoder[model_spec.target] < self._class_count
        is_test = split_private(spec, data, encoder) if spec.test_share else np.zeros_like(usable)
        self._training_people = PersonIndex(data, spec.person, np.flatnonzero(usable & ~is_test))
        self._test_people = PersonIndex(data, spec.person, np.flatnonzero(usable & is_test))
        self._training_set = TensorDataset(model_spec, encoder, self._training_people.row_indices)
        self._test_set = TensorDataset(model_spec, encoder, self._test_people.row_indices)
        self._network = networks.build_network(model_spec, None).to(device())
        self._clipper = GradientClipper(self._network, self._class_count, spec.privacy.clip)
        self._multiplier = calibrate_training(spec).multiplier
        self._prediction_cache = LastResultCache[prediction.PredictiveDistribution]()

    def noisy_moments(self) -> Contribution:
        """Sample as many batches as a training round does, so that the privacy cost is equal."""
        spec, people = self._spec, self._training_people
        sample_counts = np.zeros(people.person_count)
        for _ in range(spec.batches_per_round):
            sample_counts += noise.sample_people(people.person_count, spec.sample_rate)
        weights = people.weights * sample_counts[people.person_indices]
        row_indices, weights = people.row_indices[weights > 0], weights[weights > 0]
        sums = moments.sum_bounded_moments(
            self._encoder, spec.variables, spec.bounds, row_indices, weights
        )
        queries = moments.build_queries(spec.variables, np.asarray(weights.sum()), sums)
        return noise.release_queries(queries, self._multiplier * math.sqrt(spec.batches_per_round))

    def noisy_train(self, params: Parameters, scaling: Array, pace: Array) -> Contribution:
        """`pace` holds the learning rate, an average site's batch size, and the weight decay."""
        spec, people = self._spec, self._training_people
        learning_rate, batch_size, weight_decay = _reshape_argument(pace, 3).tolist()
        self._network.load_state_dict(params)
        parameters = list(self._network.parameters())
        x, y = self._training_set.get_loss_tensors(self._reshape_scaling(scaling))

        def iter_noisy_gradients() -> Iterator[list[Tensor]]:
            for _ in range(spec.batches_per_round):
                is_sampled = noise.sample_people(people.person_count, spec.sample_rate)
                total = self._clipper.sum_clipped_gradients(x, y, people, is_sampled)
                noisy = noise.add_noise(total, self._multiplier * spec.privacy.clip)
                flat = (torch.from_numpy(noisy) / batch_size).float().to(parameters[0].device)
                pieces = flat.split([parameter.numel() for parameter in parameters])
                yield [piece.view(p.shape) for piece, p in zip(pieces, parameters, strict=True)]

        apply_gradients(parameters, iter_noisy_gradients(), spec, learning_rate, weight_decay)
        return Contribution(dict(self._network.state_dict()))

    def noisy_score(self, params: Parameters, scaling: Array, thresholds: Array) -> Contribution:
        spec, class_count, scaling = self._spec, self._class_count, self._reshape_scaling(scaling)
        curve_count = 1 if class_count == 2 else class_count
        thresholds = _reshape_argument(thresholds, curve_count, spec.bins - 1)
        x, y = self._test_set.get_tensors(scaling)
        predicted, weights = self._predict(params, scaling, x), self._test_people.weights
        if class_count:
            queries = scoring.build_class_queries(predicted, y.numpy(), weights, thresholds)
        else:
            queries = scoring.build_regression_queries(predicted, y.numpy(), weights)
        return noise.release_queries(queries, calibrate_scoring(spec).multiplier)

    def _predict(self, params: Parameters, scaling: Array, x: Tensor) -> Array:
        model_spec = self._spec.model_spec
        network = networks.build_network(model_spec, None)  # without Opacus's hooks
        network.load_state_dict(params)
        distribution = self._prediction_cache.get_or_compute(
            [scaling, *network.state_dict().values()],
            lambda: prediction.predict_distribution(network.to(device()), model_spec, x, 0),
        )
        return distribution.mean.numpy()

    def _reshape_scaling(self, scaling: Array) -> Array:
        return _reshape_argument(scaling, 2, count_slots(self._spec.variables))


def _reshape_argument(argument: Any, *shape: int) -> Array:
    return np.array(argument, np.float64).reshape(shape)
