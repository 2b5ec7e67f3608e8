"""Fixed-point encoding, additive secret sharing and secure aggregation, without I/O or torch."""

from datasite_crypto.coordinator import Aggregator, ShareAccumulator
from datasite_crypto.errors import (
    AggregationError,
    DtypeOverflowError,
    InvalidWeightError,
    MaskMismatchError,
    ProtocolError,
    UnrepresentableError,
    ZeroWeightError,
)
from datasite_crypto.fixed import DTYPES
from datasite_crypto.keys import (
    MAX_SITES,
    MIN_SITES,
    RoundKeys,
    SignedKey,
    StudyKeys,
    hash_fields,
    hash_key_set,
    is_valid_approval,
    sign_approval,
)
from datasite_crypto.layout import CHUNK_BYTES, Bounds, Layout, Tensor, choose_chunk_size
from datasite_crypto.rings import Array
from datasite_crypto.shares import Encoded, decode, encode, reconstruct, share
from datasite_crypto.site import Shares

__all__ = [
    "CHUNK_BYTES",
    "DTYPES",
    "MAX_SITES",
    "MIN_SITES",
    "AggregationError",
    "Aggregator",
    "Array",
    "Bounds",
    "DtypeOverflowError",
    "Encoded",
    "InvalidWeightError",
    "Layout",
    "MaskMismatchError",
    "ProtocolError",
    "RoundKeys",
    "ShareAccumulator",
    "Shares",
    "SignedKey",
    "StudyKeys",
    "Tensor",
    "UnrepresentableError",
    "ZeroWeightError",
    "choose_chunk_size",
    "decode",
    "encode",
    "hash_fields",
    "hash_key_set",
    "is_valid_approval",
    "reconstruct",
    "share",
    "sign_approval",
]  # fmt: skip
