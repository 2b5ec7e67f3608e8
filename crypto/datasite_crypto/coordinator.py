"""The coordinator's side of secure aggregation: adds chunks on arrival and stores only totals."""

from collections.abc import Hashable
from fractions import Fraction

from datasite_crypto.errors import MaskMismatchError, ProtocolError, ZeroWeightError
from datasite_crypto.fixed import DTYPES, WIDE, decode_as
from datasite_crypto.layout import Bounds, Layout, Packing, Slot
from datasite_crypto.rings import Z256, Array, Bytes, Ring

_ONE = 1 << WIDE.fraction_bits


class ShareAccumulator:
    """A running total of shares. Its memory does not grow with the number of sites."""

    def __init__(self, sites: int) -> None:
        self._site_count = sites
        self._lanes: dict[Ring, Array] = {}

    def start(self, packing: Packing) -> None:
        """Reset the total for a new sum with the given `packing`."""
        self._packing = packing
        self._chunks = list(packing.iter_chunks())
        self.share_bytes = packing.share_bytes
        self._received: dict[Hashable, int] = {}
        for ring, count in packing.counts.items():
            if ring in self._lanes and self._lanes[ring].size == count * ring.limbs:
                self._lanes[ring].fill(0)  # cheaper than the page faults of new memory
            else:
                self._lanes[ring] = ring.zeros(count)

    def expects_chunk(self, site: Hashable) -> bool:
        """Whether the share from `site` is incomplete."""
        return self._received.get(site, 0) < len(self._chunks)

    def add_chunks(self, site: Hashable, chunks: Bytes) -> None:
        """Add the next chunk, or several consecutive chunks, of the share from `site`.

        Raises:
            ProtocolError: `chunks` ends inside a chunk, or extends past the end of the share.
        """
        remaining = self._add_chunk(site, memoryview(chunks))
        while remaining:
            remaining = self._add_chunk(site, remaining)

    def _add_chunk(self, site: Hashable, data: memoryview) -> memoryview:
        if not self.expects_chunk(site):
            raise ProtocolError("a share is longer than the layout allows")
        chunk_index = self._received.get(site, 0)
        ring, start, count = self._chunks[chunk_index]
        size = count * ring.width
        if len(data) < size:
            raise ProtocolError("a share does not fit the layout")
        ring.add(ring.slice_elements(self._lanes[ring], start, count), data[:size])
        self._received[site] = chunk_index + 1
        return data[size:]

    def get_totals(self) -> list[tuple[Slot, Array]]:
        """Return each slot except the check word, with its total.

        Raises:
            ProtocolError: A share is incomplete.
            MaskMismatchError: The check word shows that the masks did not cancel.
        """
        if list(self._received.values()) != [len(self._chunks)] * self._site_count:
            raise ProtocolError("a site's share is missing")
        (_, check_word), *totals = [(slot, self._get_lanes(slot)) for slot in self._packing.slots]
        if Z256.to_integers(check_word) != [self._site_count * _ONE]:
            raise MaskMismatchError
        return totals

    def _get_lanes(self, slot: Slot) -> Array:
        ring = slot.format.ring
        return ring.slice_elements(self._lanes[ring], slot.start, slot.size)


class Aggregator:
    """Aggregates rounds that have the same layout.

    For each round: call `begin_round`, add shares to `first`, call `compute_bounds`, add shares to
    `second` if it returned bounds, then call `decode_result`.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.first, self.second = ShareAccumulator(layout.sites), ShareAccumulator(layout.sites)

    def begin_round(self) -> None:
        self.first.start(self.layout.first)

    def compute_bounds(self) -> Bounds | None:
        """Decode the first sum. Return the bounds to announce, or None without a second sum."""
        (_, weight), (_, magnitudes), *self._small_totals = self.first.get_totals()
        self._weight = Fraction(Z256.to_integers(weight)[0], _ONE)
        if self._weight <= 0 and any(tensor.averaged for tensor in self.layout.tensors):
            raise ZeroWeightError
        if not self.layout.large:
            return None
        totals = decode_as("the bounds", magnitudes, WIDE, DTYPES["float64"])
        upper_bounds = totals * (1 + 2.0**-40) + 2.0**-112
        bounds = Bounds(float(self._weight), tuple(upper_bounds.tolist()))
        self.second.start(self.layout.pack_second_sum(bounds))
        return bounds

    def decode_result(self) -> tuple[list[Array], float]:
        """Return each tensor's sum or weighted mean, and the total weight."""
        layout = self.layout
        totals = self._small_totals + (self.second.get_totals() if layout.large else [])
        results = {}
        for index, (slot, lanes) in zip(layout.small + layout.large, totals, strict=True):
            tensor = layout.tensors[index]
            divisor = self._weight if tensor.averaged else 1
            flat = decode_as(tensor.name, lanes, slot.format, tensor.dtype, divisor)
            results[index] = flat.reshape(tensor.shape)
        return [results[index] for index in sorted(results)], float(self._weight)
