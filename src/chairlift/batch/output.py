"""A job's output, in the format that its name asks for."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from chairlift.batch.inputs import BatchInput, TableInput
from chairlift.batch.journal import Journal, replacing
from chairlift.batch.layouts import AddedColumns, BatchLines, CsvColumns, JsonColumns, Layout
from chairlift.batch.manifest import Manifest
from chairlift.errors import OptionError
from chairlift.files.readers import require_library
from chairlift.files.source import PARQUET, WORKBOOK
from chairlift.files.table import Row

_DELIMITED = (".csv", ".tsv")
_EXPORTED = {".xlsx": WORKBOOK, ".parquet": PARQUET}  # these cannot be appended to
_UNWRITABLE = (".xls", ".xlsm", ".xlsb", ".ods", ".gz", ".zip")


class Output:
    def __init__(self, name: Path, given: BatchInput | TableInput, escape: bool) -> None:
        self.path, self._suffix = name.resolve(), name.suffix.lower()
        self._given, self._escape = given, escape
        self._exported = _EXPORTED.get(self._suffix)
        self.rows = Path(f"{self.path}.rows") if self._exported else self.path  # the journal's
        if self._suffix in _UNWRITABLE:
            raise OptionError(
                f"{self._suffix} files cannot be written: use .csv, .tsv, .jsonl, .xlsx or .parquet"
            )
        if not given.columns and self._suffix in (*_DELIMITED, *_EXPORTED):
            raise OptionError(f"OpenAI's batch results are JSON lines, so name {name} .jsonl")
        if not escape and self._suffix not in _DELIMITED:
            raise OptionError("--no-escape is for .csv and .tsv: no other format is escaped")
        for path in (self.path, self.rows):
            if path.exists() and not path.is_file():
                raise OptionError(
                    f"{path} is not a regular file, so a job could not resume from it"
                )
        if self._exported:
            require_library(self._exported)

    def layout(self, added: Sequence[str]) -> Layout:
        """A CSV keeps the input's separator, and is marked as UTF-8 unless that was plain UTF-8."""
        columns, table = self._given.columns, self._given.table
        if not columns:
            return BatchLines()
        if self._suffix in _DELIMITED:
            separator = "\t" if self._suffix == ".tsv" else ";" if table.separator == ";" else ","
            return CsvColumns(columns, added, separator, table.marked, self._escape)
        if not self._exported:
            return JsonColumns(columns, added)
        layout = AddedColumns(columns, added)
        if self._exported == WORKBOOK:
            from chairlift.files.workbook import check_fit

            check_fit(self._given.count, len(layout.names))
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

    def finish(self, journal: Journal, layout: Layout, manifest: Manifest) -> None:
        if not isinstance(layout, AddedColumns):
            journal.sort()
            return

        def rows() -> Iterator[Row]:
            for row, written in journal.beside(self._given.table.rows):
                yield row._replace(values=row.values | layout.named(written.cells))

        try:
            with replacing(self.path) as draft:
                if self._exported == WORKBOOK:
                    from chairlift.files.workbook import write_workbook

                    write_workbook(draft, layout.names, rows())
                else:
                    from chairlift.files.parquet import write_parquet

                    write_parquet(draft, layout.names, rows, self._given.table.rows)
                self.check_unchanged(manifest)
                manifest.record({"exports": [self._digest(), _sha256(draft)]})  # either may be left
        except OSError as error:
            raise OptionError(
                f"{self.path} cannot be written ({error.strerror}). {journal.written:,} rows are "
                "safe: make room and run the same command again"
            ) from None

    def _digest(self) -> str | None:
        if not self.path.exists() or not self.path.stat().st_size:
            return None
        with self.path.open("rb") as file:
            return _sha256(file)


def _sha256(file: IO[bytes]) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
