"""Secure aggregation errors. No message contains a value that a site computed."""


class AggregationError(Exception):
    """Base class: the aggregation cannot produce a correct total."""


class UnrepresentableError(AggregationError):
    """A tensor contains a NaN, an infinity, or a value that could overflow the ring."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} holds a NaN, an infinity or a magnitude of 2^111 or more")
        self.name = name


class InvalidWeightError(AggregationError):
    """A weight is negative, not finite, or too extreme to divide by."""

    def __init__(self) -> None:
        super().__init__("a weight must be 0, or between 2^-64 and 2^53")


class ZeroWeightError(AggregationError):
    """A weighted mean was requested, and every site has weight 0."""

    def __init__(self) -> None:
        super().__init__("every site has weight 0, so there is no mean")


class DtypeOverflowError(AggregationError):
    """The total is outside the range of the tensor's dtype."""

    def __init__(self, name: str, dtype: object) -> None:
        super().__init__(f"the total of {name} does not fit {dtype}")
        self.name = name


class MaskMismatchError(AggregationError):
    """The masks did not cancel, so the total is uniform noise."""

    def __init__(self) -> None:
        super().__init__("the masks did not cancel, so the sum is noise")


class ProtocolError(AggregationError):
    """A peer violated the protocol with an invalid key, share, bound or round number."""
