"""SNGP (Liu et al., arXiv:2006.10108): a distance-preserving network with a GP output layer."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
lazy from scipy.optimize import minimize_scalar

from datasite.core.contribution import Contribution
from datasite.core.errors import DatasiteError
from datasite.layers import RandomFeatureHead, cap_spectral_norm
from datasite.layers.inspection import list_layers_in_call_order, replace_layer
from datasite.models.methods import SNGP
from datasite.models.networks import compute_outputs, outputs_to_predictions
from datasite.models.prediction import PredictiveDistribution, compute_entropy, split_batches
from datasite.models.spec import MLP, ModelSpec
from datasite_crypto import Array

# The prior's standard deviation: of a logit, or of the scaled target.
_AMPLITUDES = {"classification": 5.0, "regression": 1.0}
# In units of the RMS distance of hidden activations from their mean. That is measured on Gaussian
# noise, which convolutions attenuate far more than real images.
_MAX_LENGTH_SCALES = {"table": 2.5, "image": 10.0}
# A row that is classified with certainty has no curvature, but is still evidence of density.
MIN_CURVATURE = 0.1
PRECISION_UNIT = 2.0**-8  # small enough for the precision to fit the 64-bit ring
_LOGIT_DRAWS = 64
_RIDGES = np.logspace(-3, 0, 13).tolist()


class ResidualBody(nn.Module):
    """An isometric embedding, then residual blocks whose spectral norm is capped."""

    embedding: Tensor

    def __init__(self, inputs: int, hidden: tuple[int, ...], dropout: float) -> None:
        super().__init__()
        self.width = max((inputs, *hidden))
        self.register_buffer("embedding", nn.init.orthogonal_(torch.empty(inputs, self.width)))
        self.blocks = nn.ModuleList(nn.Linear(self.width, self.width) for _ in hidden)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1) @ self.embedding
        for block in self.blocks:
            x = x + self.dropout(block(x).relu())
        return x


class LengthScaleGain(nn.Module):
    """A learned gain above 1, so training can shorten the length scale but not lengthen it."""

    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.0))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden * (1 + (3 * self.gain).exp())


def build_residual_network(spec: ModelSpec) -> nn.Module:
    """Return the body that SNGP uses in place of a built-in Linear or MLP."""
    model = spec.model
    hidden, dropout = (model.hidden, model.dropout) if isinstance(model, MLP) else ((), 0)
    body = ResidualBody(math.prod(spec.input_shape), hidden, dropout)
    return nn.Sequential(body, nn.Linear(body.width, spec.output_count))


def convert_network(
    network: nn.Module, method: SNGP, shape: tuple[int, ...], class_count: int
) -> nn.Module:
    """Replace the last linear layer with a GP head, and cap the others' spectral norms."""
    *_, last_layer = None, *list_layers_in_call_order(network, torch.zeros(2, *shape))
    if not isinstance(last_layer, nn.Linear):
        raise DatasiteError("SNGP replaces a model's last layer, which must be an nn.Linear.")
    name = next(name for name, module in network.named_modules() if module is last_layer)
    cap_spectral_norm(network, method.cap, [name, *method.keep])
    length_scale, gain_layers = method.length_scale, []
    if length_scale is None:  # proportional to the spread of the untrained network's activations
        with torch.no_grad(), capture_inputs(last_layer) as inputs:
            network.eval()(torch.randn(64, *shape))
        max_length_scale = _MAX_LENGTH_SCALES["image" if len(shape) > 1 else "table"]
        length_scale = max_length_scale * float(inputs[-1].var(dim=0).sum().sqrt().clamp(min=1e-6))
        gain_layers.append(LengthScaleGain())
    amplitude = _AMPLITUDES["classification" if class_count else "regression"]
    head = RandomFeatureHead(
        last_layer.in_features, last_layer.out_features, method.features, length_scale, amplitude
    )
    return replace_layer(network, last_layer, nn.Sequential(*gain_layers, head)).train()


def get_head(network: nn.Module) -> RandomFeatureHead:
    return next(module for module in network.modules() if isinstance(module, RandomFeatureHead))


@contextlib.contextmanager
def capture_inputs(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that holds the inputs of the latest call to `layer`."""
    captured: list[Tensor] = []

    def record_inputs(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        captured[:] = inputs

    with layer.register_forward_pre_hook(record_inputs):
        yield captured


def get_constant_names(network: nn.Module) -> set[str]:
    """Return the names of the constant buffers, which sites need not transmit."""
    return {
        f"{prefix}.{name}"
        for prefix, module in network.named_modules(remove_duplicate=False)
        if isinstance(module, ResidualBody | RandomFeatureHead)
        for name, _ in module.named_buffers(recurse=False)
    }


def predict_batch(
    network: nn.Module, x: Tensor, class_count: int, noise: float
) -> PredictiveDistribution:
    head = get_head(network)
    with capture_inputs(head) as hidden:
        outputs = compute_outputs(network, x, class_count).cpu().double()
    is_difference = class_count == len(head.weight) == 2  # of two logits, each with this variance
    variance = head.variance(*hidden).cpu().double() * (1 + is_difference)
    if not class_count:
        return PredictiveDistribution(outputs, torch.full_like(outputs, noise), variance, variance)
    logit_variance = variance if outputs.ndim == 1 else variance[:, None]
    mean = outputs_to_predictions(outputs / (1 + logit_variance * math.pi / 8).sqrt(), class_count)
    # The expected entropy given the logits, by quasi-Monte Carlo.
    sobol = torch.quasirandom.SobolEngine(outputs[0].numel()).draw(_LOGIT_DRAWS)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        draws = torch.special.ndtri(sobol.double() + 0.5 / _LOGIT_DRAWS)
        logits = (outputs + logit_variance.sqrt() * z for z in draws)
        entropy_sum = sum(compute_entropy(outputs_to_predictions(z, class_count)) for z in logits)
    total = compute_entropy(mean)
    aleatoric = total.clamp(max=entropy_sum / _LOGIT_DRAWS)
    return PredictiveDistribution(mean, aleatoric, total - aleatoric, variance)


def sum_head_statistics(
    network: nn.Module, x: Tensor, y: Tensor, class_count: int, feature_count: int
) -> Contribution:
    """Return the precision of the head's features and, for a regression, Φᵀy and yᵀy."""
    head, start = get_head(network.eval()), 0
    precision = torch.zeros(feature_count, feature_count).double()
    projection = torch.zeros(feature_count).double()
    with torch.no_grad(), parametrize.cached(), capture_inputs(head) as hidden:
        for batch in split_batches(x) if len(x) else ():
            outputs = compute_outputs(network, batch.to(head.weight.device), class_count)
            curvature = torch.ones(len(batch))
            if class_count:
                confidence = outputs_to_predictions(outputs, class_count).amax(dim=1)
                curvature = (confidence * (1 - confidence)).clamp(min=MIN_CURVATURE)
            else:
                features = head.features(*hidden).cpu().double()
                projection += y[start : start + len(batch)] @ features
            precision += head.precision(hidden[0], curvature)
            start += len(batch)
    lower_triangle = precision.numpy()[np.tril_indices(feature_count)]
    lower_triangle *= PRECISION_UNIT / max(len(x), 1)
    sums = {"projection": projection.numpy(), "squares": y.square().sum().item()}
    return Contribution({"precision": lower_triangle}, len(x), {} if class_count else sums)


def fit_head(network: nn.Module, pooled: Contribution, method: SNGP, is_regression: bool) -> float:
    """Set the head's covariance from `pooled`. Return a regression's noise variance."""
    row_count, precision = pooled.weight, np.zeros((method.features, method.features))
    precision[np.tril_indices(method.features)] = (
        pooled.mean["precision"] * row_count / PRECISION_UNIT
    )
    precision += np.tril(precision, -1).T
    head, noise, ridge = get_head(network), 0.0, method.ridge or 1.0
    if is_regression:  # the head is a linear regression, so its exact posterior is known
        projection = pooled.sum["projection"]
        noise, ridge = _maximize_marginal_likelihood(
            precision, projection, pooled.sum["squares"], row_count, method.ridge
        )
        weights = np.linalg.solve(precision + noise * ridge * np.eye(len(precision)), projection)
        head.weight.data.copy_(torch.from_numpy(weights))
        precision /= noise
    head.fit(torch.from_numpy(precision), ridge)
    return noise


def _maximize_marginal_likelihood(
    gram: Array, projection: Array, sum_of_squares: float, row_count: float, ridge: float | None
) -> tuple[float, float]:
    """Return the noise variance and the ridge that maximise the marginal likelihood.

    A ridge that is too large would make the model overconfident far from the training rows.
    """
    eigenvalues, vectors = np.linalg.eigh(gram)
    eigenvalues, squared_projections = eigenvalues.clip(0), (projection @ vectors) ** 2

    def fit_noise(ridge: float) -> tuple[float, float, float]:
        def compute_deviance(log_noise: float) -> float:
            noise = np.exp(log_noise)
            explained = (squared_projections / (eigenvalues + noise * ridge)).sum()
            complexity = np.log1p(eigenvalues / (noise * ridge)).sum()
            return float((sum_of_squares - explained) / noise + row_count * log_noise + complexity)

        # Below this floor, float32 features would be the larger error.
        log_floor = np.log(1e-8 / min(ridge, 1))
        best = minimize_scalar(compute_deviance, bounds=(log_floor, 1), method="bounded")
        return best.fun, float(np.exp(best.x)), ridge

    return min(map(fit_noise, [ridge] if ridge else _RIDGES))[1:]
