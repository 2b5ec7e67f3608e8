"""A site's steps of `Training`."""

import itertools

import msgspec
import numpy as np
from torch import Tensor

from datasite.core.contribution import Contribution
from datasite.data.frames import Data
from datasite.features import splits
from datasite.features.moments import sum_moments
from datasite.models import networks, prediction, sngp
from datasite.models.cache import LastResultCache
from datasite.models.metric_sums import sum_basic_metrics
from datasite.models.networks import Parameters
from datasite.plans.evaluation.site import EvaluationSite
from datasite.plans.training import local_steps
from datasite.plans.training.spec import TrainingSpec
from datasite_crypto import Array

_MIN_SCORED_ROWS = 250  # test rows that a site scores in each round, if it has that many
_SCORING_SAMPLES = 4


class TrainingSite(EvaluationSite):
    def __init__(
        self, spec: TrainingSpec, data: Data, custom_class: networks.ModelFactory | None = None
    ) -> None:
        super().__init__(spec, data, custom_class)
        self._spec, self._scoring_spec = spec, spec.model_spec
        if not spec.model_spec.uncertainty.predicts_before_posterior:
            self._scoring_spec = msgspec.structs.replace(spec.model_spec, method=None)
        self._gradient_cache = LastResultCache[Parameters]()
        if spec.person:
            is_test = splits.split_by_person(data[spec.person], spec.test_share, spec.seed)
        else:
            strata = self.encoder[spec.model_spec.target] if self.class_count else self.has_target
            is_test = splits.split_by_stratum(strata, spec.test_share, spec.seed)
        order = np.random.default_rng(spec.seed).permutation(self.encoder.row_count)
        self.test_set = self.select_dataset(order[(self.has_target & is_test)[order]])
        self.training_set = self.select_dataset(np.flatnonzero(self.has_target & ~is_test))

    def moments(self, **arguments: Array) -> Contribution:
        groups, test_rows = [self.training_set.row_indices], len(self.test_set.row_indices)
        contribution = sum_moments(self.encoder, self.model_spec.variables, groups, **arguments)
        contribution.sum.update(self.count_excluded_rows(), test_rows=test_rows)
        return contribution

    def gradient(self, params: Parameters, scaling: Array, round: Array) -> Contribution:
        x, y = self._prepare_round(params, scaling, int(round))
        gradient = self._get_local_gradient([round, scaling, *params.values()], x, y)
        return Contribution(gradient, len(x))

    def _get_local_gradient(self, inputs: list[Tensor | Array], x: Tensor, y: Tensor) -> Parameters:
        def compute_gradient() -> Parameters:
            members = networks.get_members(self.network)
            gradients = (local_steps.compute_mean_gradient(m, x, y, self._spec) for m in members)
            names = local_steps.get_trainable_parameters(self.network)
            return dict(zip(names, itertools.chain(*gradients), strict=True))

        return self._gradient_cache.get_or_compute(inputs, compute_gradient)

    def train(
        self,
        params: Parameters,
        scaling: Array,
        pace: dict[str, Array],
        pooled_gradient: Parameters | None = None,
    ) -> Contribution:
        """Score the global model on the test set, then train it on the training set."""
        spec = self._spec
        hyperparameters = local_steps.RoundHyperparameters(**{k: v.item() for k, v in pace.items()})
        x, y = self._prepare_round(params, scaling, hyperparameters.round)
        correction = None
        if pooled_gradient:
            local = self._get_local_gradient([pace["round"], scaling, *params.values()], x, y)
            # Reseed, so that the RNG state is the same after a cache hit and a miss.
            self._seed_generators(hyperparameters.round)
            trainable = local_steps.get_trainable_parameters(self.network).items()
            correction = {p: pooled_gradient[n].to(self.device) - local[n] for n, p in trainable}
        # In short rounds, a full score would take longer than the training.
        max_rows = max(_MIN_SCORED_ROWS, int(spec.epochs * len(x) / 2))
        test_x, test_y = (tensor[:max_rows] for tensor in self.test_set.get_tensors(scaling))
        sample_limit = 1 if x.ndim > 2 else _SCORING_SAMPLES
        predicted = prediction.predict_distribution(
            self.network, self._scoring_spec, test_x, 0, sample_limit
        ).mean
        sums = sum_basic_metrics(predicted.numpy(), test_y.numpy())
        predicted, targets = predicted[:0], y[:0]
        for member_index, member in enumerate(networks.get_members(self.network)) if len(x) else ():
            outputs, row_indices = local_steps.train_local_steps(
                member, x, y, spec, hyperparameters, member_index, correction
            )
            predicted = networks.outputs_to_predictions(outputs, self.class_count)
            targets = y[row_indices]
        # For an ensemble, the training metrics are those of its last member.
        training_sums = sum_basic_metrics(predicted.numpy(), targets.double().numpy())
        sums |= {f"training_{name}": value for name, value in training_sums.items()}
        constants = sngp.get_constant_names(self.network)
        transmitted = {n: t for n, t in self.network.state_dict().items() if n not in constants}
        return Contribution(transmitted, len(x), sums)

    def posterior(self, params: Parameters, scaling: Array) -> Contribution:
        """Sum over the training set: a regression's squared errors, or SNGP's head statistics."""
        self._prepare_round(params, scaling, 0)
        x, y = self.training_set.get_tensors(scaling)
        return self.model_spec.member_method.sum_posterior(self.network, self.model_spec, x, y)

    def _prepare_round(
        self, params: Parameters, scaling: Array, round_number: int
    ) -> tuple[Tensor, Tensor]:
        # Not strict: SNGP's covariance is sent only after training.
        self.network.load_state_dict(params, strict=False)
        self._seed_generators(round_number)
        return self.training_set.get_loss_tensors(scaling)

    def _seed_generators(self, round_number: int) -> None:
        # The row count decorrelates the sites' random streams.
        entropy = np.random.SeedSequence([self._spec.seed, round_number, self.encoder.row_count])
        prediction.seed_generators(int(entropy.generate_state(1)[0]), self.device)
