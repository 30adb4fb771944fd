"""LibreOffice shows these texts too, apart from the padding."""

import random

import pytest
from openpyxl.utils.datetime import WINDOWS_EPOCH

from chairlift.files.number_formats import show

ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
MORNING = 45323.396


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (0.35, "0%", "35%"),
        (0.35, '0"%"', "0%"),
        (0.1 + 0.2, "General", "0.3"),
        (2.675, "0.00", "2.68"),
        (-0.001, "0.00", "0.00"),
        (999.9996, "#,##0.00", "1,000.00"),
        (0.35, ".00", ".35"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$-"),
        (-1234.5, "#,##0.00 [$€-407]", "-1,234.50 €"),
        (-0.35, "[Blue]0.0;[Red]0.0", "0.4"),
        (123456789, '[>=1000000]0.0,,"M";[>=1000]0.0,"K";0', "123.5M"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (2, "000-00-0000", "000-00-0002"),
        (1234.5678, "0.00E+00", "1.23E+03"),
        (0.005, "##0.0E+0", "5.0E-3"),
        (12.5, "# ?/?", "12 1/2"),
        (0.35, "# ?/8", "3/8"),
        (12.5, 'General" units"', "12.5 units"),
        (0, '"yes";"yes";"no"', "no"),
        (1, ";;;", ""),
        ("abc", '"Ref "@', "Ref abc"),
        (1, '"Ref "@', "1"),
        ("abc", "0.00", "abc"),
        (MORNING, "DD.MM.YYYY", "01.02.2024"),
        (MORNING, "dddd, mmmm d, yyyy", "Thursday, February 1, 2024"),
        (MORNING, r"[$-409]d\-mmm\-yy;@", "1-Feb-24"),
        (MORNING, 'yyyy"年"m"月"d"日"', "2024年2月1日"),
        (MORNING, "m/d/yyyy h:mm AM/PM", "2/1/2024 9:30 AM"),
        (MORNING, "mm:ss.0", "30:14.4"),
        (1.5, "[h]:mm", "36:00"),
    ],
)
def test_a_cell_is_shown_by_its_format(value, form, shown):
    assert show(value, form, WINDOWS_EPOCH) == shown


def test_any_format_shows_any_number():
    rng = random.Random(0)
    pieces = [*'0#?.,%/@;ymdhse "\\[]-8', "E+", "[h]", "AM/PM", "[>5]", "General", "[$€]"]
    for _ in range(3000):
        form = "".join(rng.choices(pieces, k=rng.randrange(9)))
        value = rng.choice([0, -1.5, 45323.5, 1e308, 5e-324, 10**30, "a"])
        assert isinstance(show(value, form, WINDOWS_EPOCH), str), (value, form)
