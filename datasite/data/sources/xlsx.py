"""Scans an XLSX sheet for the layout that calamine does not expose."""

import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

from datasite.core.errors import DatasiteError
from datasite.data.sources.sheet_layout import MAX_CELLS, SheetLayout, check_span

_BLOCK_BYTES = 2**22
# Excludes self-closing cells, which have a style but no value.
_CELL = re.compile(rb"""<(?:\w+:)?c\s(?=[^<>]*?\br=["']([A-Za-z]{1,7})(\d{1,10}))([^<>]*[^/>])>""")
# The columns and rows of the same cells. Two searches with one group each are much faster.
_COLUMN_LETTERS = re.compile(rb"""r=(?<=\sr=)["']([A-Za-z]{1,7})\d[^<>]*+(?<!/)>""")
_ROW_NUMBERS = re.compile(rb"""r=(?<=\sr=)["'][A-Za-z]{1,7}(\d{1,10})[^<>]*+(?<!/)>""")
_ANY_CELL = re.compile(rb"<(?:\w+:)?c[\s/>]")
_CELL_WITHOUT_REFERENCE = re.compile(rb"<(?:\w+:)?c(?=[\s>])(?![^<>]*?\br=)")
_ROW = re.compile(rb"""<(?:\w+:)?row\s[^<>]*?\br=["'](\d{1,10})""")
_HIDDEN = re.compile(rb"""hidden=["'](?:1|true)""")
_FORMULA_WITHOUT_VALUE = re.compile(rb"(?:</f>|<f\b[^<>]{0,200}/>)(?:<v ?/>|<v></v>)?</c>")


def scan_layout(archive: zipfile.ZipFile, sheet: str) -> SheetLayout:
    """Return the hidden rows and zero-padded cells of `sheet`.

    Raise DatasiteError if its span is too large or a formula has no saved result.
    """
    widths, layout = _read_padded_styles(archive), SheetLayout()
    padding = re.compile(rb"""s=(?<=\ss=)["'](%s)["']""" % b"|".join(widths))
    height = width = filled_count = 0
    for block in _read_blocks(archive, _find_sheet_part(archive, sheet)):
        if _CELL_WITHOUT_REFERENCE.search(block):  # its column is its position in the row
            counts = [len(_ANY_CELL.findall(row)) for row in block.split(b"row>")]
            height = max(height, *map(int, _ROW.findall(block)), 0)
            width, filled_count = max(width, *counts), filled_count + sum(counts)
        if not (letters := _COLUMN_LETTERS.findall(block)):
            continue
        height = max(height, *map(int, set(_ROW_NUMBERS.findall(block))))
        width = max(width, *map(_parse_column_letters, set(letters)))
        filled_count += len(letters)
        if height * width > MAX_CELLS:
            break
        for style in padding.finditer(block) if widths else ():
            if cell := _match_enclosing_tag(style, b"<", _CELL):
                position = int(cell[2]) - 1, _parse_column_letters(cell[1]) - 1
                layout.padded_widths[position] = widths[style[1]]
        for hidden in _HIDDEN.finditer(block):
            if row := _match_enclosing_tag(hidden, b"<", _ROW):
                layout.hidden_rows.append(int(row[1]) - 1)
        for formula in _FORMULA_WITHOUT_VALUE.finditer(block) if b"<f" in block else ():
            cell = _match_enclosing_tag(formula, b"<c ", _CELL)
            if cell and b't="str"' not in cell[3]:  # with t="str", the result is an empty string
                raise DatasiteError(
                    f"Cell {(cell[1] + cell[2]).decode()} of sheet {sheet!r} is a formula with no "
                    "saved result. Open the workbook in a spreadsheet, and save it again."
                )
    check_span(sheet, height, width, filled_count)
    return layout


def _match_enclosing_tag(
    match: re.Match[bytes], opening: bytes, tag: re.Pattern[bytes]
) -> re.Match[bytes] | None:
    """Match `tag` at the last occurrence of `opening` before `match`."""
    start = match.string.rfind(opening, max(0, match.start() - 2**14), match.start())
    return tag.match(match.string, start) if start >= 0 else None


def _read_blocks(archive: zipfile.ZipFile, part: str) -> Iterator[bytes]:
    with archive.open(part) as stream:
        remainder = b""
        while data := stream.read(_BLOCK_BYTES):
            complete_rows, end, remainder = (remainder[-_BLOCK_BYTES:] + data).rpartition(b"row>")
            yield complete_rows + end
        yield remainder


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - 64) * 26**index for index, letter in enumerate(letters.upper()[::-1]))


def _parse_xml(archive: zipfile.ZipFile, name: str) -> ElementTree.Element:
    with archive.open(_find_entry(archive, name)) as stream:
        return ElementTree.parse(stream).getroot()


def _find_entry(archive: zipfile.ZipFile, name: str) -> str:
    entries = {entry.lower().replace("\\", "/"): entry for entry in archive.namelist()}
    return entries[name.lower()]


def _find_sheet_part(archive: zipfile.ZipFile, sheet: str) -> str:
    relationships = {r.get("Id"): r for r in _parse_xml(archive, "xl/_rels/workbook.xml.rels")}
    workbook = _parse_xml(archive, "xl/workbook.xml")
    sheets = {element.get("name"): element for element in workbook.iterfind("*/{*}sheet")}
    attributes = {name.rpartition("}")[2]: value for name, value in sheets[sheet].items()}
    target = relationships[attributes["id"]].attrib["Target"]
    return _find_entry(archive, "xl/" + target.lstrip("/").removeprefix("xl/"))


def _read_padded_styles(archive: zipfile.ZipFile) -> dict[bytes, int]:
    """Map each zero-padding style's index to its width: format 00000 displays 37 as 00037."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = _parse_xml(archive, "xl/styles.xml")
    formats = {
        number_format.get("numFmtId"): len(code)
        for number_format in styles.iterfind("{*}numFmts/{*}numFmt")
        if re.fullmatch("0{2,30}", code := number_format.get("formatCode", ""))
    }
    format_ids = (style.get("numFmtId") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {b"%d" % index: formats[key] for index, key in enumerate(format_ids) if key in formats}
