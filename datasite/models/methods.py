"""The uncertainty methods. Each is one class that holds its options and its behaviour.

Their options are part of a spec, which the daemon parses. So every import of torch here is lazy.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta
lazy import torch
lazy from torch import Tensor, nn

from datasite.core.contribution import Contribution
from datasite.core.structs import NonNegative, Positive, TaggedStruct
lazy from datasite import layers
lazy from datasite.models import networks, prediction, sngp
lazy from datasite.models.spec import CNN, Linear, ModelSpec

SampleCount = Annotated[int, Meta(ge=2, le=10_000)]


class UncertaintyMethod(TaggedStruct, frozen=True):
    """Base class of the methods. By itself it is a deterministic network, with no uncertainty.

    Attributes:
        MEASURES: The fields of a PredictiveDistribution that a prediction reports.
        PRIVACY_BLOCKER: Why differential privacy does not cover the method, or "".
        REGULARIZES: Whether the method replaces the default architecture's dropout.
    """

    MEASURES: ClassVar[tuple[str, ...]] = ("aleatoric", "epistemic")
    PRIVACY_BLOCKER: ClassVar[str] = ""
    REGULARIZES: ClassVar[bool] = True

    @property
    def member_method(self) -> UncertaintyMethod:
        """The method of each single network."""
        return self

    @property
    def predicts_before_posterior(self) -> bool:
        """Whether `predict_batch` works during training, before `fit_posterior` has run."""
        return True

    @property
    def known_noise(self) -> float | None:
        """A regression's noise as a standard deviation, if it is given and not estimated."""
        return None

    def build_network(
        self, spec: ModelSpec, custom_class: networks.ModelFactory | None
    ) -> nn.Module:
        return networks.build_plain_network(spec, custom_class)

    def get_regularization(
        self, spec: ModelSpec, weight_decay: float, row_count: int, noise: float
    ) -> tuple[float, float]:
        """Return the weight decay and the weight of the KL term, given the default decay."""
        return weight_decay, 0.0

    def compute_diagnostics(
        self, network: nn.Module, params: Mapping[str, Any]
    ) -> dict[str, float]:
        """Return extra columns of the training history, for `network` with `params` loaded."""
        return {}

    def iter_samples(
        self, network: nn.Module, x: Tensor, class_count: int, limit: int | None, member: int = 0
    ) -> Iterator[Tensor]:
        """Yield at most `limit` sampled predictions per network. `member` selects the seeds."""
        return prediction.iter_seeded_samples(network, x, class_count, 1, member)

    def predict_batch(
        self, network: nn.Module, x: Tensor, class_count: int, noise: float, limit: int | None
    ) -> prediction.PredictiveDistribution:
        return prediction.pool_samples(self.iter_samples(network, x, class_count, limit), noise)

    def needs_posterior(self, spec: ModelSpec) -> bool:
        """Whether a last round must run `sum_posterior` over the training rows."""
        return spec.method is not None and not (spec.classes or self.known_noise)

    def sum_posterior(
        self, network: nn.Module, spec: ModelSpec, x: Tensor, y: Tensor
    ) -> Contribution:
        """At a site, return the sums over its training rows that `fit_posterior` needs."""
        errors = prediction.predict_distribution(network, spec, x, 0).mean - y
        return Contribution(weight=len(x), sum={"errors": errors.square().sum().item()})

    def fit_posterior(self, network: nn.Module, spec: ModelSpec, pooled: Contribution) -> float:
        """Update `network` in place from the pooled sums. Return a regression's noise variance."""
        return float(pooled.sum["errors"] / pooled.weight)


class MCDropout(UncertaintyMethod, frozen=True):
    """Monte Carlo dropout: dropout stays on at prediction.

    Attributes:
        rate: The dropout rate. A custom model class keeps its own rates, if it has any.
        samples: The number of forward passes per prediction.
    """

    rate: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    samples: SampleCount = 32

    def build_network(
        self, spec: ModelSpec, custom_class: networks.ModelFactory | None
    ) -> nn.Module:
        network = networks.build_plain_network(spec, custom_class, dropout=self.rate)
        return layers.add_dropout(network, self.rate, torch.zeros(2, *spec.input_shape))

    def iter_samples(
        self, network: nn.Module, x: Tensor, class_count: int, limit: int | None, member: int = 0
    ) -> Iterator[Tensor]:
        sample_count = min(self.samples, limit or self.samples)
        with layers.dropout_on(network):
            yield from prediction.iter_seeded_samples(network, x, class_count, sample_count, member)


class MFVI(UncertaintyMethod, frozen=True):
    """Mean-field variational inference: each weight is an independent Gaussian.

    Attributes:
        prior: The prior's standard deviation. By default it scales with each layer's width.
        start: The initial standard deviation of each weight.
        beta: The weight of the KL term. By default 1 for a linear model, and otherwise 0.1.
        samples: The number of forward passes per prediction.
        noise: A regression's noise as a standard deviation, if it is known.
        keep: The names of layers that stay deterministic.
    """

    PRIVACY_BLOCKER: ClassVar[str] = "Opacus cannot compute per-sample gradients for its layers"

    prior: Positive | None = None
    start: Positive = 0.02
    beta: NonNegative | None = None
    samples: SampleCount = 32
    noise: Positive | None = None
    keep: tuple[str, ...] = ()

    @property
    def known_noise(self) -> float | None:
        return self.noise

    def build_network(
        self, spec: ModelSpec, custom_class: networks.ModelFactory | None
    ) -> nn.Module:
        network = networks.build_plain_network(spec, custom_class)
        return layers.make_variational(network, self.prior, self.start, self.keep)

    def get_regularization(
        self, spec: ModelSpec, weight_decay: float, row_count: int, noise: float
    ) -> tuple[float, float]:
        # At its full weight, the KL term keeps a network with hidden layers from fitting.
        default_beta = 1.0 if isinstance(spec.model, Linear) else 0.1
        beta = default_beta if self.beta is None else self.beta
        # A regression's loss is the squared error: its NLL, times twice the noise variance.
        return 0.0, beta / row_count * (1 if spec.classes else 2 * noise)

    def compute_diagnostics(
        self, network: nn.Module, params: Mapping[str, Any]
    ) -> dict[str, float]:
        network.load_state_dict(params)
        return {"kl": layers.kl_divergence(network).item()}

    def iter_samples(
        self, network: nn.Module, x: Tensor, class_count: int, limit: int | None, member: int = 0
    ) -> Iterator[Tensor]:
        sample_count = min(self.samples, limit or self.samples)
        return prediction.iter_seeded_samples(network, x, class_count, sample_count, member)


class Ensemble(UncertaintyMethod, frozen=True):
    """A deep ensemble: networks from different initial weights, whose predictions are averaged.

    Attributes:
        method: The method of each member, or None for deterministic networks.
        members: The number of networks.
    """

    REGULARIZES: ClassVar[bool] = False

    method: MCDropout | MFVI | None = None
    members: Annotated[int, Meta(ge=2, le=100)] = 5

    @property
    def member_method(self) -> UncertaintyMethod:
        return self.method or UncertaintyMethod()

    def build_network(
        self, spec: ModelSpec, custom_class: networks.ModelFactory | None
    ) -> nn.Module:
        members = (
            self.member_method.build_network(spec, custom_class) for _ in range(self.members)
        )
        return networks.EnsembleNetwork(members)

    def iter_samples(
        self, network: nn.Module, x: Tensor, class_count: int, limit: int | None, member: int = 0
    ) -> Iterator[Tensor]:
        for index, member_network in enumerate(networks.get_members(network)):
            yield from self.member_method.iter_samples(member_network, x, class_count, limit, index)


class SNGP(UncertaintyMethod, frozen=True):
    """Spectral-normalised neural Gaussian process.

    Its uncertainty grows with distance from the training rows. A prediction takes one forward pass.

    Attributes:
        features: The number of random Fourier features.
        cap: The upper bound on each layer's spectral norm.
        length_scale: The kernel's length scale. By default it is learned.
        ridge: The prior precision of the last layer. By default a regression chooses its own.
        keep: The names of layers whose spectral norm is not capped.
    """

    MEASURES: ClassVar[tuple[str, ...]] = ("aleatoric", "epistemic", "variance")
    PRIVACY_BLOCKER: ClassVar[str] = "its precision matrix would be released without noise"

    features: Annotated[int, Meta(ge=8, le=8192)] = 1024
    cap: Positive = 0.9
    length_scale: Positive | None = None
    ridge: Positive | None = None
    keep: tuple[str, ...] = ()

    @property
    def predicts_before_posterior(self) -> bool:
        return False

    def build_network(
        self, spec: ModelSpec, custom_class: networks.ModelFactory | None
    ) -> nn.Module:
        if custom_class or isinstance(spec.model, CNN):
            network = networks.build_plain_network(spec, custom_class)
        else:
            network = sngp.build_residual_network(spec)
        return sngp.convert_network(network, self, spec.input_shape, len(spec.classes))

    def get_regularization(
        self, spec: ModelSpec, weight_decay: float, row_count: int, noise: float
    ) -> tuple[float, float]:
        # On tabular data, a kernel on overfitted features is overconfident.
        return weight_decay * (1 if spec.features[0].is_image else 5), 0.0

    def predict_batch(
        self, network: nn.Module, x: Tensor, class_count: int, noise: float, limit: int | None
    ) -> prediction.PredictiveDistribution:
        return sngp.predict_batch(network, x, class_count, noise)

    def needs_posterior(self, spec: ModelSpec) -> bool:
        return True

    def sum_posterior(
        self, network: nn.Module, spec: ModelSpec, x: Tensor, y: Tensor
    ) -> Contribution:
        return sngp.sum_head_statistics(network, x, y, len(spec.classes), self.features)

    def fit_posterior(self, network: nn.Module, spec: ModelSpec, pooled: Contribution) -> float:
        return sngp.fit_head(network, pooled, self, is_regression=not spec.classes)


Method = MCDropout | MFVI | Ensemble | SNGP | None
