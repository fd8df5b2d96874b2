"""What a workbook's XML says about cells that openpyxl reads as empty or as 0: uncached formulas and merged ranges."""

import posixpath
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from openpyxl.utils import coordinate_to_tuple
from openpyxl.worksheet.cell_range import CellRange


class SheetStructure(NamedTuple):
    """The ranges of one sheet that hold a formula with no cached value, in row order, and those that are merged."""

    uncached_ranges: list[CellRange]
    merged_ranges: list[CellRange]


def _read_relationships(archive: zipfile.ZipFile, part: str) -> list[tuple[ElementTree.Element, str]]:
    """Each relationship of `part`, with the archive member that it points to."""
    directory, name = posixpath.split(part)
    root = ElementTree.fromstring(archive.read(posixpath.join(directory, "_rels", f"{name}.rels")))
    return [(link, posixpath.normpath(posixpath.join(directory, link.attrib["Target"])).lstrip("/")) for link in root]


def _get_cached_value(cell: ElementTree.Element) -> str | None:
    """None if the formula in `cell` has no cached value. An empty value is one only in a cell of string type."""
    if cell.find("{*}is") is not None:
        return cell.findtext("{*}is/{*}t", "")
    value = cell.findtext("{*}v")
    return None if value == "" and cell.get("t") != "str" else value


def _scan_sheet(archive: zipfile.ZipFile, part: str, needs_recalculation: bool) -> SheetStructure:
    formulas: list[tuple[str | tuple[int, int], str | None]] = []  # the range or (row, column), and the cached value
    merged_ranges, row_number = [], 0
    with archive.open(part) as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag.endswith("}mergeCell"):
                merged_ranges.append(CellRange(element.attrib["ref"]))
            if not element.tag.endswith("}row"):
                continue
            # The coordinates of rows and cells are optional; without one, an element follows the previous one.
            row_number, column_number = int(element.get("r", row_number + 1)), 0
            for cell in element:
                column_number = coordinate_to_tuple(cell.attrib["r"])[1] if "r" in cell.attrib else column_number + 1
                if len(cell) and cell[0].tag.endswith("}f"):
                    array_range = cell[0].get("ref") if cell[0].get("t") == "array" else None
                    formulas.append((array_range or (row_number, column_number), _get_cached_value(cell)))
            element.clear()
    # XlsxWriter stores 0 for every formula, and flags the workbook for recalculation.
    has_placeholders = needs_recalculation and all(value in (None, "0") for _, value in formulas)
    uncached = [location for location, value in formulas if value is None or has_placeholders]
    return SheetStructure(list(map(_make_range, uncached)), merged_ranges)


def _make_range(location: str | tuple[int, int]) -> CellRange:
    if isinstance(location, str):
        return CellRange(location)
    row, column = location
    return CellRange(min_row=row, max_row=row, min_col=column, max_col=column)


def read_sheet_structure(path: Path, sheet_name: str) -> SheetStructure:
    with zipfile.ZipFile(path) as archive:
        parts_by_type = {
            link.attrib["Type"].rpartition("/")[2]: part for link, part in _read_relationships(archive, "")
        }
        workbook_part = parts_by_type["officeDocument"]
        workbook = ElementTree.fromstring(archive.read(workbook_part))
        parts_by_id = {link.attrib["Id"]: part for link, part in _read_relationships(archive, workbook_part)}
        (sheet_id,) = (
            value
            for sheet in workbook.iterfind("{*}sheets/{*}sheet")
            for key, value in sheet.attrib.items()
            if sheet.get("name") == sheet_name and key.endswith("}id")
        )
        needs_recalculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
        return _scan_sheet(archive, parts_by_id[sheet_id], needs_recalculation)
