"""Parsing of text columns: booleans, levels with variant spellings, and verbatim text."""

import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datasite.core.text import format_list
from datasite.data.columns import Column, normalize_name
from datasite.data.sources.cells import Cells

_MAX_LEVELS = 200
_GENOTYPE = re.compile(r"(?i)(([a-z])/?\2)+")  # AA, Aa and aa are distinct levels
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----")


def parse_verbatim(cells: Cells) -> Column:
    encoded = cells.text.dictionary_encode()
    codes = encoded.indices.fill_null(-1).to_numpy(False)
    return Column(cells.name, codes, encoded.dictionary.to_pylist())


def parse_text(cells: Cells, notes: list[str]) -> Column:
    """Parse booleans, or merge the variant spellings of each level into the most frequent one."""
    if cells.all_match("(?i)^(true|false)$"):
        booleans = pc.equal(pc.utf8_lower(cells.text), "true")
        values = (booleans.cast(pa.float64()) if booleans.null_count else booleans).to_numpy(False)
        return Column(cells.name, values)
    column = parse_verbatim(cells)
    labels = column.labels or []
    # These variants render identically, so merging them needs no note.
    normalized = [unicodedata.normalize("NFC", label).replace("\u00a0", " ") for label in labels]
    if len(labels) <= _MAX_LEVELS:
        canonical_labels: dict[str, str] = {}
        for code in np.argsort(-np.bincount(column.values[column.values >= 0]), kind="stable"):
            canonical_labels.setdefault(_get_level_key(normalized[code]), normalized[code])
        merged = {label: canonical_labels[_get_level_key(label)] for label in normalized}
        if replacements := [f"{a!r} as {b!r}" for a, b in merged.items() if a != b]:
            notes.append(
                f"{cells.name}: read {format_list(replacements, 4)}. --text keeps them apart."
            )
        normalized = [merged[label] for label in normalized]
    if normalized == labels:
        return column
    indices = {label: index for index, label in enumerate(dict.fromkeys(normalized))}
    codes = np.array([*(indices[label] for label in normalized), -1], np.int32)
    return Column(cells.name, codes[column.values], list(indices))


def _get_level_key(label: str) -> str:
    """Return a key that is equal for variant spellings, such as "male", "Male" and "male."."""
    if _GENOTYPE.fullmatch(label):
        return label
    # Apply NFKC only to full-width characters: elsewhere it would merge x² and x2.
    label = re.sub("[\uff01-\uff5e]", lambda match: unicodedata.normalize("NFKC", match[0]), label)
    words = normalize_name(label).translate(_TYPOGRAPHY).split()
    return re.sub(r"(?<=[^\W\d])\.$", "", " ".join(words))
