"""A site's side of secure aggregation: encodes its tensors and yields masked chunks."""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from datasite_crypto.errors import InvalidWeightError, ProtocolError
from datasite_crypto.fixed import compute_magnitude, encode_into
from datasite_crypto.keys import RoundKeys
from datasite_crypto.layout import MAX_WEIGHT, MIN_WEIGHT, Bounds, Layout, Packing
from datasite_crypto.masks import Masks
from datasite_crypto.rings import Array

_Source = tuple[Array, float]  # flat values, and the weight to multiply them by


class Shares:
    """One site's shares of a round's two sums. Each can be generated only once."""

    def __init__(
        self, layout: Layout, keys: RoundKeys, values: Sequence[Array], weight: float
    ) -> None:
        """Validate `values` and `weight`, so that a round fails before anything is sent."""
        if not (weight == 0 or MIN_WEIGHT <= weight <= MAX_WEIGHT):
            raise InvalidWeightError
        self.layout, self._keys, self._weight = layout, keys, float(weight)
        self._sources: list[_Source] = []
        self._magnitudes: list[float] = []
        self._last_sum_number = 0
        for tensor, array in zip(layout.tensors, values, strict=True):
            if (array.shape, array.dtype) != (tensor.shape, tensor.dtype):
                raise ValueError(f"{tensor.name} does not have the layout's shape and dtype")
            factor = self._weight if tensor.averaged else 1.0
            self._sources.append((array.reshape(-1), factor))
            self._magnitudes.append(compute_magnitude(tensor.name, *self._sources[-1]))

    def iter_first_share(self) -> Iterator[bytes]:
        """Return the masked chunks of the weight, large-tensor magnitudes and small tensors."""
        layout = self.layout
        header = [np.array([self._weight]), np.array([self._magnitudes[i] for i in layout.large])]
        sources = [*((part, 1.0) for part in header), *(self._sources[i] for i in layout.small)]
        return _iter_masked_chunks(layout.first, sources, self._derive_masks(1, layout.first, b""))

    def iter_second_share(self, bounds: Bounds) -> Iterator[bytes]:
        """Return the masked chunks of the large tensors, in the formats that `bounds` implies."""
        layout = self.layout
        packing = layout.pack_second_sum(bounds)
        # The key depends on the bounds. Otherwise a low bound sent to one site would probe it.
        masks = self._derive_masks(
            2, packing, np.array([bounds.weight, *bounds.magnitudes], ">f8").data
        )
        sources = [self._sources[index] for index in layout.large]
        magnitudes = [self._magnitudes[index] for index in layout.large]
        if any(
            magnitude > bound
            for magnitude, bound in zip(magnitudes, bounds.magnitudes, strict=True)
        ):
            # An error would reveal which site exceeds the bound. A random share does not.
            masks, sources = Masks.random(), [(values, 0.0) for values, _ in sources]
        return _iter_masked_chunks(packing, sources, masks)

    def _derive_masks(
        self, sum_number: int, packing: Packing, encoded_bounds: bytes | memoryview
    ) -> Masks:
        if sum_number != self._last_sum_number + 1:
            raise ProtocolError("a round's shares must be generated once each, in order")
        self._last_sum_number = sum_number
        return self._keys.derive_masks(sum_number, packing.encoded_formats, bytes(encoded_bounds))


def _iter_masked_chunks(
    packing: Packing, sources: Sequence[_Source], masks: Masks
) -> Iterator[bytes]:
    slot_sources = list(zip(packing.slots, [(np.ones(1), 1.0), *sources], strict=True))
    for ring, start, count in packing.iter_chunks():
        if start == 0:
            buffer = ring.zeros(count)
            pending = deque(item for item in slot_sources if item[0].format.ring is ring)
        lanes = ring.slice_elements(buffer, 0, count)
        while pending:
            slot, (values, weight) = pending[0]
            offset = max(0, start - slot.start)
            segment = values[offset : start + count - slot.start]
            target = ring.slice_elements(lanes, slot.start + offset - start, segment.size)
            encode_into(target, segment, weight, slot.format)
            if slot.start + slot.size > start + count:
                break  # the rest of this slot goes in the next chunk
            pending.popleft()
        masks.apply(ring, lanes)
        yield ring.pack(lanes)
