"""The workbooks are written by XlsxWriter, which shares no code with the reader."""

import io
import zipfile
from datetime import datetime, time

import pytest
import xlsxwriter

from ovbatch_core.errors import UsageError
from ovbatch_core.readers.workbook import sheets


def workbook(options=None, **rows_by_sheet):
    """A cell is a value, or a value and its format."""
    with xlsxwriter.Workbook(stream := io.BytesIO(), options) as book:
        for name, rows in rows_by_sheet.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                for column, cell in enumerate(row):
                    value, code = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.write(number, column, value, book.add_format({"num_format": code}))
    return stream.getvalue()


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize(
    ("cell", "typed"),
    [
        ("007", "007"),
        ((7, "000"), "007"),
        ((12, '"INV-"0000'), "INV-0012"),
        (123456789012345, 123456789012345),
        ((1.256, "0.00"), 1.256),
        ((1.25, "0.00 USD"), 1.25),
        ((1.25, "Rs.0.00"), 1.25),
        ((3, "# days"), 3),
        ((3, "General h"), 3),
        ((time(9, 5), "hh:mm:00"), "09:05"),
        ((time(0, 5, 1, 500_000), "mm:ss.0"), "00:05:01.500"),
        ((0.07, "0%"), "7%"),
        (True, True),
        ("a\r\nb _x000D_ 🙂", "a\r\nb _x000D_ 🙂"),
        ((datetime(2024, 3, 1), "dd/mm/yyyy"), "2024-03-01"),
        ((datetime(2024, 3, 1, 9, 5), "yyyy-mm-dd hh:mm"), "2024-03-01 09:05"),
        ((time(9, 5), "hh:mm"), "09:05"),
        ((1.5, "[h]:mm"), "36:00"),
    ],
)
def test_a_cell_comes_back_as_it_was_typed(job_fixture, cell, typed, date_1904):
    content = workbook({"date_1904": date_1904}, Data=[["text", "cell"], ["a", cell]])
    assert job_fixture.rows("a.xlsx", content) == [{"text": "a", "cell": typed}]


def test_a_title_and_empty_rows_make_no_difference(job_fixture):
    content = workbook(Data=[["Survey of 2024"], [], [None, "ID", "Text"], [None, "a", 12], [], [None, "b", "two"]])
    records = job_fixture.records("a.xlsx", content)
    assert [record.fields for record in records] == [{"id": "a", "text": "12"}, {"id": "b", "text": "two"}]
    assert [record.place for record in records] == ['sheet "Data", row 4', 'sheet "Data", row 6']


def test_the_sheet_is_the_one_that_fits_or_is_named(job_fixture):
    assert job_fixture.rows("a.xlsx", workbook(Notes=[["Read me"]], Data=[["text"], ["a"]])) == [{"text": "a"}]
    assert "Notes" in job_fixture.warnings[0]
    both = workbook(May=[["text"], ["a"]], June=[["text"], ["b"]])
    assert job_fixture.rows("a.xlsx", both, sheet="june") == [{"text": "b"}]
    with pytest.raises(UsageError, match="choose one with --sheet"):
        job_fixture.rows("a.xlsx", both)
    with pytest.raises(UsageError, match=r"the sheets are .*May.*June"):
        job_fixture.rows("a.xlsx", both, sheet="July")


def test_a_formula_with_no_value_fails_its_row(job_fixture):
    first, second = job_fixture.records("a.xlsx", workbook(Data=[["text"], ['=UPPER("a")'], ["b"]]))
    assert "A2 holds a formula with no saved value" in first.error.message
    assert second.error is None


def test_what_is_no_workbook_or_too_large_is_refused(job_fixture, monkeypatch):
    content = workbook(Data=[["text"], ["a"]])
    with zipfile.ZipFile(other := io.BytesIO(), "w") as archive:
        archive.writestr("rows.csv", "text\na")
    for bad, words in [(content[:-40], "damaged"), (other.getvalue(), "zip archive")]:
        with pytest.raises(UsageError, match=words):
            job_fixture.rows("a.xlsx", bad)
    monkeypatch.setattr(sheets, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UsageError, match="limit for a workbook"):
        job_fixture.rows("a.xlsx", content)
