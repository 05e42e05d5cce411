"""The flags that say how to read a file, where the file does not tell."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ovbatch_core.constants import InputFormat, RowKind
from ovbatch_core.errors import UsageError

if TYPE_CHECKING:
    from ovbatch_core.domain.read_options import ReadOptions


@dataclass(frozen=True)
class InputFlags:
    text_column: Annotated[str | None, typer.Option(metavar="NAME", help="The column that holds the input.")] = None
    id_column: Annotated[str | None, typer.Option(metavar="NAME", help="The column that becomes custom_id.")] = None
    kind: Annotated[
        RowKind | None,
        typer.Option(help="What to do with each text, where its column's name does not tell."),
    ] = None
    template: Annotated[
        str | None, typer.Option(help='Make each prompt from the row\'s columns, as in "Summarise: {body}".')
    ] = None
    system: Annotated[str | None, typer.Option(help="Make each row a chat that begins with this message.")] = None
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Take only the first N rows.")] = None
    format: Annotated[
        InputFormat | None,
        typer.Option("--input-format", help="Default: from its name and content."),
    ] = None
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a file that is not Unicode, such as cp1252.")
    ] = None
    delimiter: Annotated[
        str | None, typer.Option(metavar="CHARACTER", help="Between a table's cells. Default: from its header.")
    ] = None
    columns: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Names the columns of a table that has no header.")
    ] = None
    no_quotes: Annotated[bool, typer.Option("--no-quotes", help="Read a table's quotes as text.")] = False

    def reading(self) -> "ReadOptions":
        from ovbatch_core.domain.read_options import ReadOptions

        delimiter = "\t" if self.delimiter in ("\\t", "tab") else self.delimiter
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n' or not delimiter.isascii()):
            raise UsageError(
                f"--delimiter {delimiter!r} must be one ASCII character other than a quote, or the word tab"
            )
        columns = None if self.columns is None else tuple(self.columns.split(","))
        given = {name: value for name, value in vars(self).items() if name != "no_quotes"}
        return ReadOptions.model_validate(
            given | {"delimiter": delimiter, "columns": columns, "quotes": not self.no_quotes}
        )
