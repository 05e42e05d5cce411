"""Which columns are a query and its documents, and where they are only carried."""

import pytest

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.domain.requests import RerankRequest
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol import shapes
from ovbatch_core.readers.detect import read_rows


def read(folder, table, **options):
    (folder / "a.csv").write_text(table)
    return [record.fields for record in read_rows(folder / "a.csv", ReadOptions(**options))]


@pytest.mark.parametrize(
    ("table", "options", "kind", "documents", "carried"),
    [
        ("Query,Document\n7,[1] b", {}, "document", ("[1] b",), {}),
        ("query,documents\n7,\"['b', 'c']\"", {}, "documents", ("b", "c"), {}),
        ("q,documents\n7,['b']", {"query_column": "q"}, "documents", ("b",), {}),
        ("query,text\n7,[1]", {"document_column": "text"}, "document", ("[1]",), {}),
        ("query,document\n7,['b']", {"document_column": "document"}, "documents", ("b",), {}),
        (
            "q,d,text,documents\n7,['b'],t,u",
            {"query_column": "q", "document_column": "d"},
            "documents",
            ("b",),
            {"input_text": "t", "input_documents": "u"},
        ),
    ],
)
def test_columns_make_a_reranking(tmp_path, table, options, kind, documents, carried):
    (fields,) = read(tmp_path, table, **options)
    assert shapes.kind_of("plain", fields) == kind
    assert shapes.parse_request("plain", fields, JobOptions()) == RerankRequest(("7",), documents)
    assert shapes.other_columns("plain", fields) == carried


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("text", {}, "text"),
        ("prompt", {}, "prompt"),
        ("conversations", {}, "messages"),
        ("title", {"text_column": "title"}, "text"),
        ("title", {"template": "{title}"}, "prompt"),
    ],
)
def test_beside_another_input_they_are_carried_as_they_are(tmp_path, name, options, kind):
    for fields in read(tmp_path, f"{name},Query,document,documents\na,7,b,['c']\n,7,b,['c']", **options):
        assert shapes.kind_of("plain", fields) == kind
        carried = shapes.other_columns("plain", fields)
        assert carried.items() >= {"Query": 7, "document": "b", "documents": "['c']"}.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_column": "q"}, "pass both --query-column and --document-column"),
        ({"query_column": "q", "document_column": "passage"}, 'did you mean "passages"'),
        ({"query_column": "q", "text_column": "passages"}, "give no other flag"),
    ],
)
def test_flags_that_find_no_pair_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, "q,passages\na,b", **options)
