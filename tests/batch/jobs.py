import csv
import io
import json
import zipfile

import openpyxl
import pyarrow.parquet as pq

FORMATS = ["out.csv", "out.jsonl", "out.xlsx", "out.parquet"]
SHEET = "xl/worksheets/sheet1.xml"


def book(formats=None, **sheets):
    made = openpyxl.Workbook()
    made.remove(made.active)
    for title, rows in sheets.items():
        sheet = made.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for place, form in (formats or {}).items():
        sheet[place].number_format = form
    made.save(file := io.BytesIO())
    return file.getvalue()


def repacked(content, name, change):
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new,
    ):
        for part in old.namelist():
            new.writestr(part, change(old.read(part)) if part == name else old.read(part))
    return file.getvalue()


def packed(table, **options):
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def read(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(names, row, strict=True)) for row in rows]
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
