"""The cells of an .xlsx file, a row at a time.

It opens only the parts that decide what a cell shows, so no other part can get a file refused.
"""

import math
import posixpath
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, time
from typing import IO, Any, NamedTuple
from urllib.parse import unquote
from xml.etree.ElementTree import Element, iterparse, parse

from openpyxl.styles.numbers import BUILTIN_FORMATS, is_datetime, is_timedelta_format
from openpyxl.utils.cell import column_index_from_string, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601, to_excel

from chairlift.errors import OptionError, brief
from chairlift.files.number_formats import GENERAL, show
from chairlift.files.source import Source
from chairlift.files.values import Formula

MAX_ROWS = 1_048_576  # these two are Excel's own
MAX_COLUMNS = 16_384
MAX_MERGES = 1_048_576
MAX_SHEET_BYTES = 2**30  # unpacked. A sheet is streamed, and the other parts are held in memory
MAX_STRINGS_BYTES = 2**28
MAX_PART_BYTES = 2**24
MAX_RATIO = 200  # of a large part's size to its packed size. Real ones reach about 30

# Excel writes what XML cannot hold as _x000D_, and so has to escape text that looks like that.
_ESCAPED = re.compile(r"_x(00[01][0-9A-F]|D[89A-F][0-9A-F]{2}|FFF[EF]|005F)_")
_MERGE = re.compile(rb"""[<:]mergeCell\s+ref=["']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})["']""")
# Excel shows these built-in dates as the reader's country writes them, so we use ISO's form.
_BY_COUNTRY = dict.fromkeys([14, *range(27, 32), 36, *range(50, 59)], "yyyy-mm-dd")
_BY_COUNTRY |= {22: "yyyy-mm-dd hh:mm"} | dict.fromkeys(range(32, 36), "hh:mm:ss")
_BUILT_IN = BUILTIN_FORMATS | {  # openpyxl misspells these two
    44: r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)',
    47: "mm:ss.0",
}


class Style(NamedTuple):
    stored: str = GENERAL  # the number format, as a workbook states it
    shown: str = GENERAL
    kind: str | None = None  # "date", "time", "datetime" or "duration"


class Cell(NamedTuple):
    stored: Any  # a date is a number of days
    style: Style = Style()


class Merge(NamedTuple):
    """Rows count from 1, and columns from 0."""

    top: int
    bottom: int
    columns: range


class Tab(NamedTuple):
    title: str
    part: str
    visible: bool


class Book:
    def __init__(self, source: Source) -> None:
        self._name = source.name
        with self._reading():
            self._zip = zipfile.ZipFile(source.raw)
            self._parts = {_normal(part.filename): part for part in self._zip.infolist()}
            main = next(part for _, kind, part in self._related("") if kind == "officeDocument")
            related, root = [*self._related(main)], self._tree(main)
            sheets = {key: part for key, kind, part in related if kind == "worksheet"}
            self.tabs = [
                Tab(tab.attrib["name"], sheets[key], tab.get("state", "visible") == "visible")
                for tab in root.iterfind("{*}sheets/{*}sheet")
                for attribute, key in tab.items()
                if attribute.endswith("}id") and key in sheets
            ]
            self._epoch = MAC_EPOCH if _is_set(root, "workbookPr", "date1904") else WINDOWS_EPOCH
            self._uncalculated = _is_set(root, "calcPr", "fullCalcOnLoad")
            parts = {kind: part for _, kind, part in related if part in self._parts}
            self._styles = self._read_styles(parts["styles"]) if "styles" in parts else {}
            self._strings = []
            if strings := parts.get("sharedStrings"):
                self._strings = [*map(_text, self._each(strings, "si", MAX_STRINGS_BYTES))]

    def rows(self, tab: Tab) -> Iterator[tuple[int, dict[int, Cell]]]:
        """Each row's number, and its cells by column. An empty one's `stored` is None."""
        number = 0
        with self._reading():
            for row in self._each(tab.part, "row", MAX_SHEET_BYTES):
                last, number = number, int(row.get("r") or number + 1)
                if number > MAX_ROWS:
                    raise OptionError(f"{self._name} has more than {MAX_ROWS:,} rows")
                if number <= last:
                    raise ValueError(f"row {number} comes after row {last}")
                cells, column = {}, -1
                for cell in row.iterfind("{*}c"):
                    letters = cell.get("r", "").rstrip("0123456789")
                    column = column_index_from_string(letters) - 1 if letters else column + 1
                    cells[column] = Cell(self._stored(cell), self._style(cell))
                yield number, cells

    def merges(self, tab: Tab) -> list[Merge]:
        """They are listed after all the rows, which a search passes much faster than a parser."""
        found, tail = set(), b""
        with self._reading(), self._open(tab.part, MAX_SHEET_BYTES) as file:
            while block := file.read(2**20):
                found.update(_MERGE.findall(tail + block))
                tail = block[-200:]
                if len(found) > MAX_MERGES:
                    raise OptionError(f"{self._name} has more than {MAX_MERGES:,} merged ranges")
            corners = (range_boundaries(reference.decode()) for reference in sorted(found))
            merges = [Merge(top, end, range(left - 1, right)) for left, top, right, end in corners]
        return sorted(merges, key=lambda merge: merge.top)

    def value(self, cell: Cell) -> Any:
        """With the type that its format gives it."""
        stored, (form, _, kind) = cell
        if type(stored) is int and stored >= 0 and re.fullmatch("00+", form):
            return str(stored).zfill(len(form))  # a code, such as 00123
        if kind and type(stored) in (int, float):
            with suppress(ValueError, OverflowError):
                value = from_excel(stored, self._epoch, timedelta=kind == "duration")
                is_day = kind == "date" and isinstance(value, datetime) and value.time() == time()
                return value.date() if is_day else value
        return stored

    def shown(self, cell: Cell) -> str:
        if isinstance(cell.stored, bool):
            return str(cell.stored).upper()
        return "" if cell.stored is None else show(cell.stored, cell.style.shown, self._epoch)

    def _stored(self, cell: Element) -> Any:
        kind, text, formula = cell.get("t", "n"), None, None
        for child in cell:
            if child.tag.endswith("}is"):
                return _text(child)
            if child.tag.endswith("}v"):
                text = child.text or ""
            elif child.tag.endswith("}f"):
                formula = child.text or ""
        # Scripts save no result, or save 0 and ask Excel to calculate the workbook as it opens.
        is_saved = text or (text == "" and kind == "str")
        if formula is not None and (not is_saved or (text == "0" and self._uncalculated)):
            return Formula(f"={formula}")
        if not text:
            return None
        match kind:
            case "s":
                return self._strings[int(text)]
            case "b":
                return text in ("1", "true")
            case "d":
                return to_excel(from_ISO8601(text), self._epoch)
            case "n":
                with suppress(ValueError):
                    if math.isfinite(number := float(text)):
                        return int(text) if text.lstrip("-").isdigit() else number
        return _unescaped(text)

    def _style(self, cell: Element) -> Style:
        style = self._styles.get(cell.get("s", "0"), Style())
        if cell.get("t") == "d" and not style.kind:
            return Style("yyyy-mm-dd hh:mm:ss", "yyyy-mm-dd hh:mm:ss", "datetime")
        return style

    def _read_styles(self, part: str) -> dict[str, Style]:
        root, styles = self._tree(part), {}
        stated = {
            int(form.attrib["numFmtId"]): form.get("formatCode", GENERAL)
            for form in root.iterfind("{*}numFmts/{*}numFmt")
        }
        stored, shown = _BY_COUNTRY | _BUILT_IN | stated, _BUILT_IN | _BY_COUNTRY | stated
        for index, style in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
            form = stored.get(key := int(style.get("numFmtId", 0)), GENERAL)
            kind = "duration" if is_timedelta_format(form) else is_datetime(form.lower())
            styles[str(index)] = Style(form, shown.get(key, GENERAL), kind)
        return styles

    def _related(self, part: str) -> Iterator[tuple[str, str, str]]:
        """The id, kind and name of each part that this one refers to."""
        folder, name = posixpath.split(part)
        for link in self._tree(posixpath.join(folder, "_rels", f"{name}.rels")):
            target = posixpath.join(folder, _normal(link.get("Target", ""), keep_root=True))
            yield link.get("Id", ""), link.get("Type", "").rpartition("/")[2], _normal(target)

    def _tree(self, part: str) -> Element:
        with self._open(part, MAX_PART_BYTES) as file:
            return parse(file).getroot()

    def _each(self, part: str, tag: str, limit: int) -> Iterator[Element]:
        """Whatever has ended outside such an element is dropped, so memory stays flat."""
        above: list[Element] = []
        inside, ending = 0, "}" + tag
        with self._open(part, limit) as file:
            for event, element in iterparse(file, ("start", "end")):
                is_wanted = element.tag.endswith(ending)
                if event == "start":
                    above.append(element)
                    inside += is_wanted
                    continue
                above.pop()
                inside -= is_wanted
                if is_wanted:
                    yield element
                if above and not inside:
                    above[-1].remove(element)

    def _open(self, name: str, limit: int) -> IO[bytes]:
        """The size is the directory's: the zip reader never gives more than that states."""
        part = self._parts[name]
        limit = min(limit, max(MAX_RATIO * part.compress_size, MAX_PART_BYTES))
        if part.file_size > limit:
            raise OptionError(
                f"{self._name} is too large: its part {brief(part.filename)} unpacks to "
                f"{part.file_size:,} bytes, and the limit is {limit:,}. Save the sheet as CSV"
            )
        return self._zip.open(part)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OptionError:
            raise
        except Exception as error:  # whatever a damaged part leads to
            raise OptionError(
                f"{self._name} is damaged, or is not an .xlsx workbook: {brief(str(error))}"
            ) from None


def _normal(name: str, keep_root: bool = False) -> str:
    """A part's name, which programs spell in any case and with either slash."""
    name = posixpath.normpath(unquote(name).replace("\\", "/").lower())
    return name if keep_root else name.lstrip("/")


def _is_set(root: Element, tag: str, attribute: str) -> bool:
    return any(each.get(attribute) in ("1", "true") for each in root.iterfind("{*}" + tag))


def _text(string: Element) -> str:
    """Plain, or in runs with fonts of their own. A guide to its pronunciation is left out."""
    parts = [*string.iterfind("{*}t"), *string.iterfind("{*}r/{*}t")]
    return _unescaped("".join(part.text or "" for part in parts))


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    units = _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)
    return units.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
