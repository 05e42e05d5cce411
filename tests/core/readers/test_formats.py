import codecs
import subprocess
import sys

import pytest

from ovbatch_core.errors import UsageError
from ovbatch_core.readers import READERS, FormatSpec


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [("a.trial", "one", {}), ("a.csv", "TRIAL1", {}), ("a.csv", "one", {"format": "trial"})],
    ids=["suffix", "magic bytes", "name"],
)
def test_an_entry_in_the_table_is_all_that_a_format_needs(job_fixture, monkeypatch, name, content, options):
    monkeypatch.setitem(READERS, "trial", FormatSpec("text:read_text", (".trial",), (b"TRIAL1",)))
    assert job_fixture.rows(name, content, **options) == [{"text": content}]


def test_an_unknown_format_is_refused_with_the_known_ones(job_fixture):
    with pytest.raises(UsageError, match=r""""format" is "xml": input should be 'jsonl', 'json', .* or '\w+'$"""):
        job_fixture.rows("a.jsonl", '{"text": "a"}', format="xml")


def test_the_table_imports_nothing_heavy():
    program = "import sys, ovbatch_core.readers; print({'pyarrow', 'pydantic', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_a_byte_order_mark_takes_precedence_over_the_encoding_option(job_fixture):
    assert job_fixture.rows("a.txt", codecs.BOM_UTF8 + "é".encode(), encoding="cp1252") == [{"text": "é"}]


def test_utf8_that_begins_with_nul_is_read_once_it_is_named(job_fixture):
    assert job_fixture.rows("a.txt", b"a\0bc", encoding="utf-8") == [{"text": "a\0bc"}]
