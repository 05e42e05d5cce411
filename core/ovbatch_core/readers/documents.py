"""Reads a whole file as one row's text: plain text and Markdown as they are, and HTML as what it shows."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path

from ovbatch_core.domain.read_options import ReadOptions, Warn
from ovbatch_core.domain.rows import MAX_ROW_CHARACTERS, Record
from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.json_codec import escape_surrogates
from ovbatch_core.readers.compression import suffix_of
from ovbatch_core.readers.text import TextFile, decoding_error

_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst", *_HTML_SUFFIXES)

_UNSHOWN = {"script", "style", "template", "noscript", "svg", "nav"}
_PARAGRAPHS = {
    *("p", "div", "section", "article", "main", "aside", "header", "footer", "title", "blockquote", "pre", "hr"),
    *("ul", "ol", "dl", "table", "figure", "figcaption", "details", "summary", "address", "form"),
}
_HEADINGS = {f"h{level}": f"{'#' * level} " for level in range(1, 7)}
_LINES = {"br": "", "tr": "", "dt": "", "dd": "", "li": "- "}
_WHITE_SPACE = re.compile(r"[ \t\n\f]+")


def read_document(path: Path, options: ReadOptions, _warn: Warn) -> Iterator[Record]:
    with TextFile(path, options.encoding).open() as stream:
        stream.reconfigure(newline=None)
        text = stream.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        reason = f"the document is longer than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
        yield Record(1, {"text": None}, RowError(ErrorCode.INVALID_VALUE, reason))
        return
    text = (shown_text(text) if suffix_of(path.name) in _HTML_SUFFIXES else text).rstrip().lstrip("\n")
    error = decoding_error(text)
    yield Record(1, {"text": escape_surrogates(text) if error else text}, error)


def shown_text(html: str) -> str:
    """With Markdown's headings and blank lines, at which chunks break."""
    parser = _TextParser()
    parser.feed(html.replace("<![", "<!-["))  # Python's parser can raise on Word's conditional sections
    parser.close()
    return "".join(parser.pieces)


class _TextParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._depths = dict.fromkeys((*_UNSHOWN, "pre"), 0)
        # What goes before the next text, if there is any.
        self._line_breaks, self._mark, self._space = 0, "", ""

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._separate(tag, 1)
        self._mark = _HEADINGS.get(tag) or _LINES.get(tag) or self._mark

    def handle_endtag(self, tag: str) -> None:
        self._separate(tag, -1)
        if tag in _HEADINGS or tag == "li":
            self._mark = ""

    def handle_data(self, data: str) -> None:
        if any(self._depths[tag] for tag in _UNSHOWN):
            return
        spaced = data if self._depths["pre"] else _WHITE_SPACE.sub(" ", data)
        text = spaced if self._depths["pre"] else spaced.strip(" ")
        self._space = self._space or " " * (spaced[:1] != text[:1])
        if text:
            gap = "\n" * self._line_breaks or self._space
            self.pieces += [gap * bool(self.pieces), self._mark, text]
            self._line_breaks, self._mark, self._space = 0, "", " " * (spaced[-1] != text[-1])

    def _separate(self, tag: str, step: int) -> None:
        if tag in self._depths:
            self._depths[tag] = max(self._depths[tag] + step, 0)
        if tag in ("td", "th"):
            self._space = " | "
        self._line_breaks = max(self._line_breaks, 2 if tag in _PARAGRAPHS or tag in _HEADINGS else tag in _LINES)
