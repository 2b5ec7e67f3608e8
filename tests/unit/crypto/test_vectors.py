"""Checks the vectors in docs/protocol.md against the package and a reference implementation."""

import hashlib
import json
import struct

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF, HKDFExpand

import datasite_crypto
from support.aggregation import add_shares
from support.manual import get_block_texts

VECTORS = json.loads(get_block_texts("docs/protocol.md", "json")[0])
SITES, ROUNDS = VECTORS["sites"], VECTORS["rounds"]
ID, INPUTS = (bytes.fromhex(VECTORS[name] * 32) for name in ("id", "inputs"))
IDENTITIES = [
    Ed25519PrivateKey.from_private_bytes(bytes.fromhex(s["identity"] * 32)) for s in SITES
]
STUDY_KEYS = [
    X25519PrivateKey.from_private_bytes(bytes.fromhex(s["study_key"] * 32)) for s in SITES
]
ROSTER = [identity.public_key().public_bytes_raw() for identity in IDENTITIES]
WEIGHTS = [site["weight"] for site in SITES]
PROTOCOL = b"datasite secure sum 1"


def test_encodings():
    for number, element in VECTORS["encodings"]:
        assert datasite_crypto.encode(number).packed[::-1].hex() == element
    for number in VECTORS["refused"]:
        with pytest.raises(datasite_crypto.UnrepresentableError):
            datasite_crypto.encode(float(number))


def run_package(vector):
    """Return the fields of `vector` that the package computes."""
    keys = [
        datasite_crypto.StudyKeys(i, ID, ROSTER, p)
        for i, p in zip(IDENTITIES, STUDY_KEYS, strict=True)
    ]
    tensors = [
        datasite_crypto.Tensor(str(index), (t["size"],), np.dtype(t["dtype"]), t["kind"] == "mean")
        for index, t in enumerate(vector["tensors"])
    ]
    layout, shares = datasite_crypto.Layout(tensors, 3), []
    for site, site_keys in enumerate(keys):
        site_keys.agree_keys([other.signed_key for other in keys])
        values = [np.full(t["size"], t["values"][site], t["dtype"]) for t in vector["tensors"]]
        round_keys = site_keys.derive_round_keys(VECTORS["step"], vector["number"], INPUTS)
        shares.append(datasite_crypto.Shares(layout, round_keys, values, WEIGHTS[site]))
    aggregator = datasite_crypto.Aggregator(layout)
    aggregator.begin_round()
    add_shares(aggregator.first, first := [[*site.iter_first_share()] for site in shares])
    computed = {"first": [hashlib.sha256(b"".join(share)).hexdigest() for share in first]}
    if bounds := aggregator.compute_bounds():
        add_shares(
            aggregator.second, second := [[*site.iter_second_share(bounds)] for site in shares]
        )
        computed["bounds"] = [bounds.weight, *bounds.magnitudes]
        slots = layout.pack_second_sum(bounds).slots[1:]
        computed["formats"] = [[slot.format.ring.bits, slot.format.fraction_bits] for slot in slots]
        computed["second"] = [hashlib.sha256(b"".join(share)).hexdigest() for share in second]
    computed["totals"] = [np.unique(total).item() for total in aggregator.decode_result()[0]]
    return computed


@pytest.mark.parametrize("vector", ROUNDS, ids=lambda vector: vector["covers"])
def test_package_matches_vectors(vector):
    inputs = {name: vector[name] for name in ("covers", "number", "tensors")}
    assert inputs | run_package(vector) == vector


def hash_fields(*fields):
    parts = [struct.pack(">q", field) if isinstance(field, int) else field for field in fields]
    return hashlib.sha256(b"".join(struct.pack(">q", len(p)) + p for p in parts)).digest()


def hash_reference_share(site_index, number, sum_number, slots, bounds):
    """Hash a share as specified. Each slot is (ring bits, fraction bits, values)."""

    def hash_key_set(sites):
        pairs = sorted((ROSTER[s], STUDY_KEYS[s].public_key().public_bytes_raw()) for s in sites)
        return hash_fields(*(part for pair in pairs for part in pair))

    context = hash_fields(
        PROTOCOL, b"mask", ID, VECTORS["step"], number, hash_key_set(range(3)), INPUTS
    )
    formats = b"".join(struct.pack(">3q", bits, f, len(numbers)) for bits, f, numbers in slots)
    streams = []
    for other in {0, 1, 2} - {site_index}:
        info = hash_fields(PROTOCOL, b"pair", ID, hash_key_set([site_index, other]))
        secret = HKDF(SHA256(), 32, None, info).derive(
            STUDY_KEYS[site_index].exchange(STUDY_KEYS[other].public_key())
        )
        key = HKDFExpand(SHA256(), 32, hash_fields(context, sum_number, formats, bounds)).derive(
            secret
        )
        stream = Cipher(algorithms.AES(key), modes.CTR((2).to_bytes(16))).encryptor()
        streams.append((stream, 1 if ROSTER[site_index] < ROSTER[other] else -1))
    share = hashlib.sha256()
    for bits, f, numbers in sorted(slots, key=lambda slot: -slot[0]):
        for x in numbers:
            masks = [
                sign * int.from_bytes(s.update(bytes(bits // 8)), "little") for s, sign in streams
            ]
            share.update(((round(x * 2**f) + sum(masks)) % 2**bits).to_bytes(bits // 8, "little"))
    return share.hexdigest()


def choose_reference_format(tensor, bound, total_weight):
    e = next(e for e in range(-128, 128) if bound * (1 + 2**-16) < 2**e)
    divisor = max(total_weight, 2**-64) if tensor["kind"] == "mean" else 1
    for bits in (32, 64):
        f = bits - 1 - e
        error = len(SITES) / 2 ** (f + 1) / divisor
        match tensor["dtype"], tensor["kind"]:
            case "int64", "sum" if f >= 0:
                return [bits, 0]
            case "int64", "mean" if bits == 64 and error + bound / divisor / 2**52 < 1e-7:
                return [bits, f]
            case "float32", _ if error < 1e-7:
                return [bits, f]
            case "float64", _ if bits == 64 and error < 1e-15:
                return [bits, f]
    return [256, 128]


@pytest.mark.parametrize("site_index", range(3))
@pytest.mark.parametrize("vector", ROUNDS, ids=lambda vector: vector["covers"])
def test_reference_implementation_matches_vectors(vector, site_index):
    def get_numbers(tensor):
        factor = WEIGHTS[site_index] if tensor["kind"] == "mean" else 1
        return [tensor["values"][site_index] * factor] * tensor["size"]

    small = [tensor for tensor in vector["tensors"] if tensor["size"] == 1]
    large = [tensor for tensor in vector["tensors"] if tensor["size"] > 4096]
    magnitudes = [abs(get_numbers(tensor)[0]) for tensor in large]
    first = [
        (256, 128, x) for x in ([1], [WEIGHTS[site_index]], magnitudes, *map(get_numbers, small))
    ]
    assert (
        hash_reference_share(site_index, vector["number"], 1, first, b"")
        == vector["first"][site_index]
    )
    if large:
        total_weight, *bounds = vector["bounds"]
        formats = [
            choose_reference_format(tensor, bound, total_weight)
            for tensor, bound in zip(large, bounds, strict=True)
        ]
        assert formats == vector["formats"]
        second = [(*form, get_numbers(t)) for form, t in zip(formats, large, strict=True)]
        packed = struct.pack(f">{1 + len(bounds)}d", total_weight, *bounds)
        share = hash_reference_share(
            site_index, vector["number"], 2, [(256, 128, [1]), *second], packed
        )
        assert share == vector["second"][site_index]


def test_both_implementations_match_approval_vector():
    expected = bytes.fromhex(VECTORS["approval"])
    assert IDENTITIES[0].sign(hash_fields(PROTOCOL, b"approval", ID)) == expected
    assert datasite_crypto.sign_approval(IDENTITIES[0], ID) == expected


def test_documented_secret_sharing_example_runs():
    example = {}
    exec(get_block_texts("docs/protocol.md", "python")[0], example)
    assert len(example["totals"]) == 3
