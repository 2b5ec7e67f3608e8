"""Protocol violations produce an error, never an incorrect total."""

from dataclasses import replace

import numpy as np
import pytest

from datasite_crypto import Bounds, MaskMismatchError, ProtocolError, StudyKeys
from support.aggregation import (
    REQUEST,
    add_shares,
    aggregate_securely,
    make_agreed_keys,
    make_unagreed_keys,
    prepare_shares,
)

LARGE = [[np.full(5000, site, np.float32)] for site in (1, 2, 3)]


@pytest.mark.parametrize("context", [(1, 1, b""), (0, 2, b""), (0, 1, b"other inputs")])
def test_different_round_context_causes_mask_mismatch(context):
    with pytest.raises(MaskMismatchError):
        aggregate_securely(LARGE, round_contexts=[(0, 1, b""), (0, 1, b""), context])


@pytest.mark.parametrize("announced", [(2.5, 2.5, 2.5), (6.0, 6.0, 6.5)])
def test_low_or_unequal_bounds_cause_mask_mismatch(announced):
    aggregator, shares = prepare_shares(LARGE)
    add_shares(aggregator.first, [site.iter_first_share() for site in shares])
    aggregator.compute_bounds()
    site_bounds = [Bounds(3, (bound,)) for bound in announced]
    add_shares(
        aggregator.second,
        [site.iter_second_share(b) for site, b in zip(shares, site_bounds, strict=True)],
    )
    with pytest.raises(MaskMismatchError):
        aggregator.decode_result()


@pytest.mark.parametrize("bounds", [Bounds(3, ()), Bounds(3, (np.nan,)), Bounds(-1, (6.0,))])
def test_malformed_bounds_are_refused(bounds):
    _, shares = prepare_shares(LARGE)
    shares[0].iter_first_share()
    with pytest.raises(ProtocolError):
        shares[0].iter_second_share(bounds)


def test_masks_cannot_be_reused():
    _, [site, *_] = prepare_shares(LARGE)
    site.iter_first_share()
    with pytest.raises(ProtocolError):
        site.iter_first_share()
    site.iter_second_share(Bounds(3, (6.0,)))
    with pytest.raises(ProtocolError):
        site.iter_second_share(Bounds(3, (6.0,)))
    keys = make_agreed_keys(3)
    keys[0].derive_round_keys(0, 5, b"")
    keys[0].agree_keys([other.signed_key for other in keys])
    with pytest.raises(ProtocolError, match="has been used"):
        keys[0].derive_round_keys(1, 5, b"")


def test_a_missing_repeated_or_short_share_gives_no_total():
    aggregator, shares = prepare_shares(LARGE)
    first = [list(site.iter_first_share()) for site in shares]
    add_shares(aggregator.first, first[:2])
    with pytest.raises(ProtocolError, match="missing"):
        aggregator.compute_bounds()
    with pytest.raises(ProtocolError, match="longer"):
        aggregator.first.add_chunks(0, first[0][0])
    with pytest.raises(ProtocolError, match="does not fit"):
        aggregator.first.add_chunks(2, first[2][0][:-1])


def test_a_site_agrees_only_to_one_valid_key_for_each_site_on_the_roster():
    identities, keys = make_unagreed_keys(3)
    a, b, c = (site_keys.signed_key for site_keys in keys)
    roster = [a.identity, b.identity, c.identity]
    unknown = make_unagreed_keys(3)[1][0].signed_key
    for offered in (
        [a, b],
        [a, b, b],
        [a, b, c, c],
        [a, b, unknown],
        [a, b, replace(c, key=unknown.key)],
        [a, b, StudyKeys(identities[2], b"another request", roster).signed_key],
        [StudyKeys(identities[0], REQUEST, roster).signed_key, b, c],
    ):
        with pytest.raises(ProtocolError):
            keys[0].agree_keys(offered)
        with pytest.raises(ProtocolError, match="not been agreed"):
            keys[0].derive_round_keys(0, 1, b"")


def test_roster_of_two_sites_is_rejected():
    with pytest.raises(ProtocolError, match="between 3"):
        make_unagreed_keys(2)
