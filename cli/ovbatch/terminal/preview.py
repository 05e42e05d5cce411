"""A few results side by side with their inputs, and the estimate of a job."""

import os
from collections.abc import Iterator, Sequence
from typing import TextIO

from rich.cells import cell_len
from rich.filesize import decimal
from rich.text import Text

from ovbatch.estimate import JobEstimate
from ovbatch.terminal.progress import duration
from ovbatch.terminal.tables import indented, table
from ovbatch_core.jobs.preview.examples import Example

_GAP = "  "
_MIN_COLUMN_WIDTH = 16
_LOG_WIDTH = 120


def terminal_width(stream: TextIO) -> int:
    try:
        return os.get_terminal_size(stream.fileno()).columns or _LOG_WIDTH
    except OSError:  # `isatty` cannot tell, since Windows' NUL passes for a terminal
        return _LOG_WIDTH


def example_table(examples: Sequence[Example], width: int) -> str:
    """One line for each. The widest columns are cut first, and the last ones are left out if that is too little."""
    names = list(dict.fromkeys(name for example in examples for name in example))
    columns = [[_one_line(cell) for cell in (name, *(each.get(name, "") for each in examples))] for name in names]
    widths = [max(map(cell_len, column)) for column in columns]

    def fits(limit: int) -> bool:
        return sum(min(each, limit) + len(_GAP) for each in widths) <= width

    while len(widths) > 2 and not fits(_MIN_COLUMN_WIDTH):
        del widths[-1], columns[-1]
    limit = next(filter(fits, range(width, 1, -1)), 1)
    if widths[0] > limit:
        columns[0][1:] = _without_common_start(columns[0][1:], limit)
        widths[0] = max(map(cell_len, columns[0]))
    cut = [[_cut(cell, min(each, limit)) for cell in column] for column, each in zip(columns, widths, strict=True)]
    return "\n".join((_GAP + _GAP.join(row)).rstrip() for row in zip(*cut, strict=True))


def _one_line(text: str) -> str:
    """With no control character, since `table` spells those out."""
    return table([[" ".join(text.split())]])


def _without_common_start(inputs: list[str], width: int) -> list[str]:
    """A template's instructions would fill the column, and make all rows look alike."""
    common = os.path.commonprefix(inputs).rfind(" ") + 1  # noqa: RUF071 (they are not paths)
    return [f"…{text[common:]}" for text in inputs] if len(set(inputs)) > 1 and common > width // 4 else inputs


def _cut(cell: str, width: int) -> str:
    text = Text(cell)
    text.truncate(width, overflow="ellipsis", pad=True)
    return text.plain


def estimate_report(estimate: JobEstimate, width: int) -> str:
    title = f"An estimate for {estimate.rows:,} rows, from a sample of {estimate.sampled_rows:,}"
    figures = indented(_estimate_lines(estimate))
    return f"{title}\n{figures}\n\n{example_table(estimate.examples, width)}"


def _estimate_lines(estimate: JobEstimate) -> Iterator[tuple[str, str]]:
    yield "work", "about " + " to ".join(dict.fromkeys(map(duration, estimate.work_seconds)))
    reading, loading = duration(estimate.reading_seconds), duration(estimate.loading_seconds)
    yield "before it", f"{reading} to read the input, {loading} to load the model"
    tokens = (_rounded(count) for count in (estimate.input_tokens, estimate.output_tokens, estimate.computed_tokens))
    yield "tokens", "about {} in, {} out, {} computed".format(*tokens)
    yield "output", f"about {decimal(estimate.output_bytes)} of {estimate.output_format}"
    counted = {"in the input": estimate.refused_rows, "in the sample": estimate.sample_failures}
    causes = [f"{count:,} {code} {where}" for where, failures in counted.items() for code, count in failures.items()]
    yield "failures", f"about {estimate.failure_share:.1%}: {', '.join(causes)}" if causes else "none in the sample"


def _rounded(count: int) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"
