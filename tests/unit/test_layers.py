"""The uncertainty layers, compared with closed forms and PyTorch reference implementations."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from datasite import DatasiteError, layers
from datasite.models import prediction


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_kl_divergence_matches_torch_distributions():
    network = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(12, 4, bias=False))
    network = layers.make_variational(network, prior=0.7)
    expected = 0
    for layer in (network[0], network[2]):
        for name, mean in layer.mean.named_parameters():
            layer.log_std[name].data.normal_(-1)
            expected += kl_divergence(Normal(mean, layer.log_std[name].exp()), Normal(0, 0.7)).sum()
    torch.testing.assert_close(layers.kl_divergence(network), expected)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(5, 3), (5,)),
        (nn.Conv1d(2, 4, 3, groups=2, padding=1, padding_mode="reflect"), (2, 5)),
        (nn.Conv2d(2, 3, 3, stride=2).to(memory_format=torch.channels_last), (2, 5, 5)),
    ],
)
def test_output_sampling_matches_moments_of_weight_sampling(layer, shape):
    x, variational = torch.randn(1, *shape), layers.make_variational(layer, start=0.3)

    def forward_with_sampled_weights():
        weights = {name: p + 0.3 * torch.randn_like(p) for name, p in layer.named_parameters()}
        return torch.func.functional_call(layer, weights, x)

    with torch.no_grad():
        actual = variational(x.expand(4000, *shape))
        expected = torch.cat([forward_with_sampled_weights() for _ in range(4000)])
    torch.testing.assert_close(actual.mean(0), expected.mean(0), atol=0.15, rtol=0)
    torch.testing.assert_close(actual.std(0), expected.std(0), atol=0, rtol=0.07)


@pytest.mark.parametrize("convert", [layers.make_variational, layers.cap_spectral_norm])
def test_error_names_unsupported_layers(convert):
    network = nn.ModuleDict(
        {
            "words": nn.Embedding(5, 4),
            "attention": nn.MultiheadAttention(4, 1),
            **{name: nn.Linear(4, 4) for name in ("first", "second", "plain")},
            "norm": nn.BatchNorm1d(4),
        }
    )
    network["second"].weight = network["first"].weight
    with pytest.raises(DatasiteError, match=r"words \(Embedding\), attention .* second \(tied"):
        convert(network)
    assert type(network["plain"]) is nn.Linear
    convert(network, keep=["words", "attention", "first", "second"])
    assert type(network["plain"]) is not nn.Linear


@pytest.mark.parametrize("layer", [nn.Linear(20, 7), nn.Linear(7, 20), nn.Conv2d(3, 8, 3)])
@pytest.mark.parametrize("scale", [0.1, 10])
def test_spectral_cap_matches_svd(layer, scale):
    layer = type(layer)(*((3, 8, 3) if layer.weight.ndim > 2 else layer.weight.shape[::-1]))
    original_weight = layer.weight.data.mul_(scale).clone()
    norm = torch.linalg.svdvals(original_weight.flatten(1))[0]
    layers.cap_spectral_norm(layer, 0.9)
    torch.testing.assert_close(layer.weight, original_weight * min(1, 0.9 / norm))
    assert len(layer.state_dict()) == 2  # excludes the power iteration vector
    optimizer = torch.optim.Adam(layer.parameters(), 0.01)
    for _ in range(50):
        optimizer.zero_grad()
        (-layer.weight.sum()).backward()
        optimizer.step()
    assert torch.linalg.svdvals(layer.weight.flatten(1))[0] < 0.93  # one iteration behind
    assert torch.linalg.svdvals(layer.eval().weight.flatten(1))[0] <= 0.9 + 1e-6


def test_random_features_approximate_gaussian_kernel():
    head, x = layers.RandomFeatureHead(3, 1, 8192, length_scale=2, amplitude=3), torch.randn(9, 3)
    expected = 9 * torch.exp(-torch.cdist(x, x).square() / 8)
    torch.testing.assert_close(head.features(x) @ head.features(x).T, expected, atol=0.4, rtol=0)


def test_dropout_on_leaves_other_layers_in_eval_mode():
    network = layers.add_dropout(
        nn.Sequential(nn.Linear(3, 50), nn.BatchNorm1d(50), nn.Linear(50, 1))
    )
    x, _ = torch.ones(4, 3), network.eval()
    with layers.dropout_on(network):
        first, second = network(x), network(x)
    assert not torch.equal(first, second)
    assert network[1].num_batches_tracked == 0
    assert torch.equal(network(x), network(x))


def test_uncertainty_decomposition_matches_closed_form():
    """Two samples per row: confident and opposed; both uniform; one confident, one uniform."""
    samples = torch.tensor([[[1, 0], [0.5, 0.5], [1, 0]], [[0, 1], [0.5, 0.5], [0.5, 0.5]]])
    pooled, bit = prediction.pool_samples(samples.double(), 0), math.log(2)
    assert pooled.mean.tolist() == [[0.5, 0.5], [0.5, 0.5], [0.75, 0.25]]
    assert pooled.aleatoric.tolist() == pytest.approx([0, bit, bit / 2])
    assert pooled.epistemic.tolist() == pytest.approx([bit, 0, 1.5 * bit - 0.75 * math.log(3)])
    pooled = prediction.pool_samples(torch.tensor([[1.0], [2], [6]]).double() + 1e9, noise=0.25)
    assert [pooled.mean - 1e9, pooled.aleatoric, pooled.epistemic] == pytest.approx(
        [3, 0.25, 14 / 3]
    )
