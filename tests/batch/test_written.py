"""Dates and numbers as rows write them. The texts are model-written."""

import json
import random
import re
from datetime import date

import pytest
from checkpoints import SMOL

from chairlift.batch.manifest import CONVERTS
from chairlift.batch.written import (
    DATE_PATTERN,
    DAY_FIRST,
    MONTH_FIRST,
    check_year,
    iso_date,
    mended,
    mentions_a_date,
    order_in,
)
from chairlift.config import DEFAULT_MODEL

NAMED = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d %B %Y",
    "%B %d, %Y",
    "%A, %d %b %Y",
    "%a %b. %d %Y",
    "%d-%b-%y",
)


@pytest.mark.parametrize(
    ("order", "forms"),
    [
        (None, (*NAMED, "%d.%m.%Y", "%dth of %B, %Y", "%d. %B %Y")),
        (DAY_FIRST, (*NAMED, "%d/%m/%Y", "%d-%m-%y")),
        (MONTH_FIRST, (*NAMED, "%m/%d/%Y", "%m-%d-%y", "%m.%d.%Y")),
    ],
)
def test_a_date_may_be_copied_and_is_read_back(order, forms):
    for ordinal in random.Random(0).sample(range(712_000, 748_000), 100):
        day = date.fromordinal(ordinal)
        for text in map(day.strftime, forms):
            for written in (text, text.upper(), re.sub(r"\b0(?=\d\D)", "", text)):
                assert re.search(DATE_PATTERN, written), written
                assert iso_date(written, written, order) == day.isoformat(), written


def test_a_date_with_no_order_is_read_only_if_it_has_one_meaning():
    assert iso_date("25/12/2027", "", None) == iso_date("12/25/27", "", DAY_FIRST) == "2027-12-25"
    assert iso_date("3/3/2027", "", None) == "2027-03-03"
    for answer in ("03/04/2027", "Wed. 03/04/27"):
        with pytest.raises(ValueError, match="--dates day-first"):
            iso_date(answer, "", None)
    with pytest.raises(ValueError, match="is not a date"):
        iso_date("30 February 2027", "", None)


def test_a_year_has_to_come_from_the_text():
    for text in ("15 March 2027", "3/15/27", "15MAR27", "20270315", "Today is 2026-12-30."):
        check_year("2027-03-15", text)
    for text in ("Due 15 March", "Due March 27", "Founded in 1927. Due 15 March", "Thanks!"):
        with pytest.raises(ValueError, match="gave 2027-03-15, but the row has no such year"):
            check_year("2027-03-15", text)


@pytest.mark.usefixtures("fitted_smol")
def test_an_invented_year_fails_its_row(batch):
    rows = table("Acme must pay by 15 March.", "Bolt must pay by 15 March 2027.")
    flags = "--prompt", "{body}", "--fields", "due:date", "--model", SMOL
    first, second = batch(rows, *flags, name="in.jsonl", status=3)
    assert first["due"] is None and "no such year" in first["error"]
    assert second["due"] == "2027-03-15"


def test_a_date_is_noticed_without_its_year():
    dated = ("by 15 March.", "3rd of Sept", "May 3rd, 5 pm", "on 3/4", "2027-01-15", "04MAR")
    assert all(map(mentions_a_date, dated))
    assert not any(map(mentions_a_date, ("12 radios", "3 markers for $12.50", "in 3-4 weeks")))


@pytest.mark.slow
def test_an_optional_date_is_null_rather_than_invented(batch):
    rows = table(
        "Valley Ski School here. We ordered 12 radios weeks ago and we are furious.",
        "This is Alpine Rentals. Please send 40 helmets by 15 March. Many thanks!",
    )
    fields = "customer, quantity:int, due:date?, mood:calm|angry"
    flags = "--prompt", "{body}", "--fields", fields, "--model", DEFAULT_MODEL
    undated, yearless = batch(rows, *flags, name="in.jsonl", status=3)
    assert (undated["quantity"], undated["due"], undated["error"]) == (12, None, None)
    assert "no such year" in yearless["error"]


def test_the_models_own_guess_at_the_order_does_not_count():
    text = "Sent on 2027-01-02, and again on 01/02/27. Due 05/06/2027."
    assert iso_date("2027-05-06", text, DAY_FIRST) == "2027-06-05"
    assert iso_date("June 5, 2027", text, MONTH_FIRST) == "2027-05-06"
    assert iso_date("2027-01-02", text, DAY_FIRST) == "2027-01-02"
    assert iso_date("2027-03-04", "Due 03.04.2027.", None) == "2027-04-03"
    with pytest.raises(ValueError, match="05/06/2027"):
        iso_date("2027-05-06", text, None)


@pytest.mark.parametrize(
    ("texts", "order"),
    [
        (["by 25/12/2027.", "on 3/4/27"], DAY_FIRST),
        (["12-25-27"] * 20 + ["25/12/27"], MONTH_FIRST),
        (["12/25/27", "25/12/27"], None),
        (["3/4/27", "2027-12-25", "2027/13/01/20", "version 1.13.20"], None),
    ],
)
def test_the_other_dates_show_the_order(texts, order):
    assert order_in(texts) == order


@pytest.mark.parametrize(
    ("text", "answer", "value"),
    [
        ("2 at $956.32.", 95632, 956.32),
        ("89,90 EUR on 15.03.2027", 8990, 89.9),
        ("-89,90", -8990, -89.9),
        ("89,90", 899 * 10**97, 89.9),
        ("44.630,19", 44.63019, 44630.19),
        ("21.786,15", 21.786, 21786.15),
        ("$41,033.10", 41033, 41033.1),
        ("1\u202f250,50 or 7'100.25", 125050, 1250.5),
        ("$12.50, and order 1250", 1250, 1250),
        ("100 at $12.50", 1250, 1250),
        ("Qty 2 150.50", 15050, 150.5),
        ("fifteen bags of 1.5 kg", 15, 15),
        ("185 cm", 1.85, 1.85),
        ("1,999 cents", 19.99, 19.99),
        ("12.50 or 125.0", 1250, 1250),
        ("1.250", 1250, 1250),
        ("1.5 million", 1500000, 1500000),
        ("12.5%", 0.125, 0.125),
        ("Worth the $4.99. Lovely!", 4, 4),
        ("forty", 10**400, 10**400),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_number_is_mended_only_from_the_same_digits(text, answer, value):
    assert mended(answer, text) == value


def test_a_number_that_another_field_has_is_not_taken_again():
    assert mended(100, "A hundred stamps at $1.00", taken=[100, 1]) == 100


def test_a_job_begun_without_conversions_says_so(batch, tmp_path, caplog):
    flags = "--prompt", "{text}", "--fields", "total:number", "--max-tokens", 1
    for limit in (1, 2):
        batch("text\na\nb\nc\n", *flags, "--limit", limit, status=3)
    assert "garbled" not in caplog.text
    recorded = json.loads((manifest := tmp_path / "out.jsonl.job").read_text())
    del recorded[CONVERTS]
    manifest.write_text(json.dumps(recorded, indent=1))
    assert len(batch("text\na\nb\nc\n", *flags, status=3)) == 3 and "garbled" in caplog.text


def table(*texts):
    return "".join(json.dumps({"body": text}) + "\n" for text in texts)


@pytest.mark.usefixtures("fitted_smol")
def test_a_date_of_two_meanings_fails_its_row_until_the_order_is_given(batch):
    rows = table("Acme must pay by 03/04/2027.", "Bolt must pay by 15 March 2027.")
    flags = "--prompt", "{body}", "--fields", "due:date, ok:bool", "--model", SMOL
    first, second = batch(rows, *flags, name="in.jsonl", status=3)
    assert "--dates" in first["error"] and first["due"] is None and first["ok"] is not None
    assert second["due"] == json.loads(second["answer"])["due"] == "2027-03-15"
    flags += ("--dates", "month-first")
    batch(rows, *flags, name="in.jsonl", status=1)
    done = batch(rows, *flags, "--retry-failed", name="in.jsonl")
    assert [row["due"] for row in done] == ["2027-03-04", "2027-03-15"]


@pytest.mark.slow
@pytest.mark.parametrize("fields", ["total:number, due:date", "total:number[], due:date?"])
def test_the_default_model_reads_invoices(batch, fields):
    invoices = {
        "Invoice from Acme Ltd for $1,250.50, due 15 March 2027.": (1250.5, "2027-03-15"),
        "Invoice from Bolt for $956.32, due 25/12/2027.": (956.32, "2027-12-25"),
        "Invoice from Cork for 89,90 EUR, due 03/04/2027.": (89.9, "2027-04-03"),
        "Invoice from Dune for $472.62, due 27-Dec-2025.": (472.62, "2025-12-27"),
    }
    flags = "--prompt", "{body}", "--fields", fields, "--model", DEFAULT_MODEL
    rows = batch(table(*invoices), *flags, name="in.jsonl")
    found = [(row["total"], row["due"]) for row in rows]
    if "[]" in fields:
        found = [(*totals, due) for totals, due in found]
    assert found == [*invoices.values()]
