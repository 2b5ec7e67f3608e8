"""Scans an ODS file for the sheet layout that calamine does not expose."""

import zipfile
from xml.etree import ElementTree

from datasite.data.sources.sheet_layout import SheetLayout, check_span

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_SHEET, _ROW = f"{_TABLE}table", f"{_TABLE}table-row"
_ROWS_REPEATED = f"{_TABLE}number-rows-repeated"
_COLUMNS_REPEATED = f"{_TABLE}number-columns-repeated"
_ROWS_SPANNED, _COLUMNS_SPANNED = f"{_TABLE}number-rows-spanned", f"{_TABLE}number-columns-spanned"


def scan_layouts(archive: zipfile.ZipFile) -> dict[str, SheetLayout]:
    """Return each sheet's hidden rows and merged cells. Reject a sheet whose span is too large."""
    layouts, layout = {}, SheetLayout()
    row = height = width = filled_count = 0
    with archive.open("content.xml") as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag == _ROW:
                repeat_count = _get_count(element, _ROWS_REPEATED)
                column = row_width = 0
                for cell in element:
                    if (row_span := _get_count(cell, _ROWS_SPANNED)) > 1:
                        right = column + _get_count(cell, _COLUMNS_SPANNED) - 1
                        layout.merges.append(((row, column), (row + row_span - 1, right)))
                    column += _get_count(cell, _COLUMNS_REPEATED)
                    if len(cell) or any(name.endswith("value-type") for name in cell.attrib):
                        row_width, filled_count = column, filled_count + 1
                row += repeat_count
                if row_width:
                    height, width = row, max(width, row_width)
                    if element.get(f"{_TABLE}visibility", "visible") != "visible":
                        layout.hidden_rows.append(row - repeat_count)
                element.clear()
            elif element.tag == _SHEET:
                check_span(name := element.get(f"{_TABLE}name", ""), height, width, filled_count)
                layouts[name], layout = layout, SheetLayout()
                row = height = width = filled_count = 0
    return layouts


def _get_count(element: ElementTree.Element, name: str) -> int:
    return max(1, int(text)) if (text := element.get(name)) else 1
