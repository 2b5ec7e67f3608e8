"""Runs secure aggregation with no network."""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from datasite_crypto import Aggregator, Layout, Shares, StudyKeys, Tensor

REQUEST = b"r" * 32


def make_unagreed_keys(sites):
    identities = [Ed25519PrivateKey.generate() for _ in range(sites)]
    roster = [identity.public_key().public_bytes_raw() for identity in identities]
    return identities, [StudyKeys(identity, REQUEST, roster) for identity in identities]


def make_agreed_keys(sites):
    _, keys = make_unagreed_keys(sites)
    for site_keys in keys:
        site_keys.agree_keys([other.signed_key for other in keys])
    return keys


def add_shares(total, shares):
    for site, chunks in enumerate(shares):
        for chunk in chunks:
            total.add_chunks(site, chunk)


def prepare_shares(values, weights=None, averaged=False, round_contexts=None):
    """`values` holds each site's arrays, and `round_contexts` its step, number and inputs."""
    sites = len(values)
    tensors = [Tensor(f"t{i}", a.shape, a.dtype, averaged) for i, a in enumerate(values[0])]
    aggregator = Aggregator(Layout(tensors, sites))
    aggregator.begin_round()
    rows = zip(
        make_agreed_keys(sites),
        round_contexts or [(0, 1, b"")] * sites,
        values,
        weights or [1] * sites,
        strict=True,
    )
    return aggregator, [
        Shares(aggregator.layout, k.derive_round_keys(*t), v, w) for k, t, v, w in rows
    ]


def aggregate_securely(values, **options):
    aggregator, shares = prepare_shares(values, **options)
    add_shares(aggregator.first, [site.iter_first_share() for site in shares])
    if bounds := aggregator.compute_bounds():
        add_shares(aggregator.second, [site.iter_second_share(bounds) for site in shares])
    return aggregator.decode_result()[0]
