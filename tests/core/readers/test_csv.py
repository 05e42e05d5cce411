import codecs

import pandas as pd
import pytest

from ovbatch_core.errors import UsageError
from tests.support.job_fixture import packed

CLEAN = 'id,text,stars\n007,"Grüße, ""all""",4\n8,"two\nlines",5\n'
ROWS = [{"id": "007", "text": 'Grüße, "all"', "stars": 4}, {"id": "8", "text": "two\nlines", "stars": 5}]


def separated_by(delimiter):
    return CLEAN.replace(", ", "\0").replace(",", delimiter).replace("\0", ", ")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        codecs.BOM_UTF8 + CLEAN.encode(),
        separated_by("\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        "\n" + CLEAN.replace("4\n", "4\n\n,,\n  \n"),
        *map(separated_by, (";", "\t", "|", ", ")),
        CLEAN.replace("id,text,stars", "ID, Text ,stars "),
        CLEAN.replace("s\n", "s,,\n").replace("4\n", "4,,\n").replace("5\n", "5,,\n"),
        packed(CLEAN.encode(), "gzip"),
    ],
    ids=lambda _: "",
)
@pytest.mark.parametrize("name", ["rows.csv", "rows.TSV.gz", "standard input"])
def test_a_table_reads_the_same_however_it_was_saved(job_fixture, name, content):
    assert job_fixture.rows(name, content) == ROWS
    assert job_fixture.warnings == []


@pytest.mark.parametrize("title", ["Reviews, March\n\n", "Text\n", "sep=,\n", "Made by,Ann,2024\n,,\n", 'The "best\n'])
def test_a_title_above_the_header_is_left_out_and_said_so(job_fixture, title):
    assert job_fixture.rows("rows.csv", title + CLEAN) == ROWS
    assert "what stands above it is left out" in job_fixture.warnings[0]


def test_a_row_has_the_line_that_it_begins_on(job_fixture):
    assert [record.line for record in job_fixture.records("rows.csv", CLEAN + "\n9,c,1")] == [2, 3, 6]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "-2"], [1, None, -2]),
        (["1", "2.5"], [1.0, 2.5]),
        (["TRUE", "false"], [True, False]),
        *(([*"1" * 3000, odd], [*"1" * 3000, odd]) for odd in ("007", "n/a", "1.10", "1e5", "+3", "nan", "9" * 20)),
    ],
)
def test_a_column_has_a_type_only_if_every_cell_keeps_its_spelling(job_fixture, cells, values):
    read = [row["x"] for row in job_fixture.rows("rows.csv", "text,x\n" + "".join(f"a,{cell}\n" for cell in cells))]
    assert repr(read) == repr(values)


def test_an_input_that_looks_like_a_number_stays_text(job_fixture):
    assert job_fixture.rows("rows.csv", "id,body\n1,42\n", text_column="body") == [{"id": "1", "text": "42"}]


def test_a_template_gets_each_cell_as_it_is_spelt(job_fixture):
    rows = job_fixture.rows("rows.csv", "year,size,ok\n1999,1,TRUE\n2000,1.5,FALSE\n", template="{year} {size} {ok}")
    assert [(row["prompt"], row["year"]) for row in rows] == [("1999 1 TRUE", 1999), ("2000 1.5 FALSE", 2000)]


def test_options_lists_and_mixed_kinds_are_read_from_what_pandas_writes(job_fixture):
    rows = [
        {"prompt": "a", "max_tokens": 3, "stop": ["\n"]},
        {"context": "", "choices": [" it's", " b"], "gold": 1},
        {"messages": [{"role": "user", "content": "c"}]},
    ]
    read = job_fixture.rows("rows.csv", pd.DataFrame(rows).to_csv(index=False))
    filled = [{name: value for name, value in row.items() if value is not None} for row in read]
    assert filled == [{"context": ""} | row for row in rows]


def test_a_list_as_numpy_prints_it_is_not_taken_for_one_choice(job_fixture):
    assert job_fixture.rows("rows.csv", "context,choices\na,['b' 'c']\n")[0]["choices"] == "['b' 'c']"


def test_unnamed_and_repeated_columns_are_kept(job_fixture):
    (row,) = job_fixture.rows("rows.csv", ",text,x,x,x_2\n0,a,1,2,3\n")
    assert row == {"column_1": 0, "text": "a", "x": 1, "x_3": 2, "x_2": 3}


def test_a_comma_outside_quotes_fails_its_row_instead_of_cutting_its_text(job_fixture):
    good, bad = job_fixture.records("rows.csv", "id,text\n1,a\n2,well, then\n")
    assert good.error is None
    assert 'has 3 cells and the header 2; put quotes around a cell that holds ","' in bad.error.message


@pytest.mark.parametrize(
    ("content", "texts", "warning"),
    [
        ("text,x\na\n", ["a"], "line 2: a row has fewer cells"),
        ("text,x\na,1\ntext,x\nb,2\n", ["a", "b"], "line 3: a line that repeats the header"),
        ('"text", "x"\na, 1\n"text", "x"\nb, 2\n', ["a", "b"], "line 3: a line that repeats the header"),
        ('id\ttext\n1\t"So" he said\n2\t"b"\n', ['"So" he said', '"b"'], "every quote in the file is read as text"),
        ('id\ttext\n1\t"a\n2\tb"\n', ["a\n2\tb"], "line 2: a quoted cell spans lines that look like rows"),
    ],
)
def test_what_is_mended_or_in_doubt_draws_a_warning(job_fixture, content, texts, warning):
    assert [row["text"] for row in job_fixture.rows("rows.csv", content)] == texts
    assert warning in job_fixture.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "message", "flags", "texts"),
    [
        ("a.csv", "1,one\n2,two\n", "line 1: .* --columns", {"columns": ("id", "text")}, ["one", "two"]),
        ("a.csv", "a,one\nb,text\nc,two\n", "--columns", {"columns": ("id", "text")}, ["one", "text", "two"]),
        ("a.csv", "title,body\na,b\n", '"title", "body".* --text-column', {"text_column": "Body"}, ["b"]),
        ("a.csv", "Text,TEXT\na,b\n", "could both be .* --text-column", {"text_column": "TEXT"}, ["b"]),
        ("a.csv", "text,text\na,b\n", "2 columns are named .* --text-column", {"text_column": "text_2"}, ["b"]),
        ("a.csv", "id:text\n1:a\n", "--delimiter", {"delimiter": ":"}, ["a"]),
        ("a.csv", 'text\n"a\nb\n', "line 2: .* --no-quotes", {"quotes": False}, ['"a', "b"]),
        ("a.csv", b"text,ann\xe9e\n\xe9,1\n", "0xe9 .* --encoding", {"encoding": "cp1252"}, ["é"]),
        ("a.txt", "id\ttext\n1\ta\n", "looks like a table; pass --input-format", {"format": "csv"}, ["a"]),
        ("a.txt", '{"text": "a"}\n', "look like JSON; pass --input-format", {"format": "jsonl"}, ["a"]),
        ("standard input", "one\ntwo\n", "pass --input-format", {"format": "text"}, ["one", "two"]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(job_fixture, name, content, message, flags, texts):
    with pytest.raises(UsageError, match=message):
        job_fixture.rows(name, content)
    assert [row["text"] for row in job_fixture.rows(name, content, **flags)] == texts


def test_plain_text_has_one_row_a_line(job_fixture):
    records = job_fixture.records("notes.txt", b'\xef\xbb\xbftext\r\n\r\n  "two", 2\n\xff\n007')
    assert [(record.line, record.fields["text"]) for record in records if not record.error] == [
        (1, "text"),
        (3, '  "two", 2'),
        (5, "007"),
    ]
    assert (records[2].line, records[2].error.code) == (4, "invalid_text")


def test_a_workbook_is_refused_by_name(job_fixture):
    with pytest.raises(UsageError, match=r"Excel workbook.*save the sheet as CSV"):
        job_fixture.rows("rows.csv", b"PK\x03\x04\x14\x00")


def test_an_empty_cell_in_a_table_of_one_column_is_still_a_row(job_fixture):
    records = job_fixture.records("a.csv", 'text\na\n""\n\nb\n')
    assert [record.line for record in records] == [2, 3, 5]
