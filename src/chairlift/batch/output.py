"""A job's output, in the format that its name asks for."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from chairlift.batch.inputs import BatchInput, TableInput
from chairlift.batch.journal import Journal, disturbed, replacing
from chairlift.batch.layouts import AddedColumns, BatchLines, CsvColumns, JsonColumns, Layout
from chairlift.batch.manifest import Manifest, manifest_path
from chairlift.batch.tasks import cause_of
from chairlift.errors import OptionError
from chairlift.files.formulas import is_formula, was_formula
from chairlift.files.readers import Rows, require_library
from chairlift.files.source import PARQUET, WORKBOOK
from chairlift.files.table import Row

_DELIMITED = (".csv", ".tsv")
_EXPORTED = {".xlsx": WORKBOOK, ".parquet": PARQUET}  # these cannot be appended to
_UNWRITABLE = (".xls", ".xlsm", ".xlsb", ".ods", ".gz", ".zip")


class Output:
    def __init__(self, name: Path, escape: bool) -> None:
        self.path, self._suffix = name.resolve(), name.suffix.lower()
        self._name, self._escape = name, escape
        self._exported = _EXPORTED.get(self._suffix)
        self.rows = Path(f"{self.path}.rows") if self._exported else self.path  # the journal's
        self.files = {self.path, self.rows, manifest_path(self.path)}  # all that the job writes
        if self._suffix in _UNWRITABLE:
            raise OptionError(
                f"{self._suffix} files cannot be written: use .csv, .tsv, .jsonl, .xlsx or .parquet"
            )
        if not escape and self._suffix not in _DELIMITED:
            raise OptionError("--no-escape is for .csv and .tsv: no other format is escaped")
        for path in (self.path, self.rows):
            if path.exists() and not path.is_file():
                raise OptionError(
                    f"{path} is not a regular file, so a job could not resume from it"
                )
        if self._exported:
            require_library(self._exported)

    def layout(self, given: BatchInput | TableInput, added: Sequence[str], former: bool) -> Layout:
        """A CSV keeps the input's separator, and is marked as UTF-8 unless that was plain UTF-8."""
        columns, table = given.columns, given.table
        if not columns and self._suffix in (*_DELIMITED, *_EXPORTED):
            raise OptionError(f"OpenAI's batch results are JSON lines, so name {self._name} .jsonl")
        if not columns:
            return BatchLines()
        if self._suffix in _DELIMITED:
            separator = "\t" if self._suffix == ".tsv" else ";" if table.separator == ";" else ","
            rule = was_formula if former else is_formula
            needs_escape = rule if self._escape else lambda text: False
            return CsvColumns(columns, added, separator, table.marked, needs_escape)
        if not self._exported:
            return JsonColumns(columns, added)
        layout = AddedColumns(columns, added)
        if self._exported == WORKBOOK:
            from chairlift.files.workbook import check_fit

            check_fit(given.count, len(layout.names))
        return layout

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
        self.rows.unlink(missing_ok=True)

    def check_unchanged(self, manifest: Manifest) -> None:
        """An export is made anew by every run, which must not wipe out somebody's edits."""
        if self._exported and self._digest() not in [None, *manifest.recorded.get("exports", [])]:
            raise OptionError(
                f"{self.path} has been changed since this job wrote it: move it away, and run "
                "the same command again"
                if manifest.recorded
                else f"{self.path} exists and is not the output of a job: choose another name, or "
                "pass --overwrite"
            )

    def finish(
        self, given: Rows, journal: Journal, layout: Layout, manifest: Manifest
    ) -> dict[int, str]:
        """Returns the errors, by line, of rows that were answered and that the format harms."""
        if not isinstance(layout, AddedColumns):
            journal.sort()
            return {}
        harmed: dict[int, str] = {}

        def rows() -> Iterator[Row]:
            for row, written in journal.beside(given):
                yield row._replace(values=row.values | layout.named(written.cells))

        def fail(row: Row, error: Exception) -> None:
            (column,) = layout.named({"error": None})
            if not row.values.get(column):
                row.values[column] = harmed[row.line] = f"line {row.line}: {cause_of(error)}"

        with journal.writing(self.path), replacing(self.path) as draft:
            if self._exported == WORKBOOK:
                from chairlift.files.workbook import write_workbook

                write_workbook(draft, layout.names, rows(), fail)
            else:
                from chairlift.files.parquet import write_parquet

                write_parquet(draft, layout.names, rows, given)
            journal.verify()
            self.check_unchanged(manifest)
            self._made = _sha256(draft)
            manifest.record({"exports": [self._digest(), self._made]})  # either may be left
        return harmed

    def verify(self, journal: Journal) -> None:
        """That the file which the user named is the one that was written, and is whole."""
        if not self._exported:
            journal.verify()
        if self._name.resolve() != self.path or (self._exported and self._digest() != self._made):
            raise disturbed(self._name)

    def _digest(self) -> str | None:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            return _sha256(file) if file.read(1) else None
        return None


def _sha256(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
