"""The flags that name a table for the results."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ovbatch_core.errors import UsageError

if TYPE_CHECKING:
    from ovbatch_core.domain.jobs import TableDestination
    from ovbatch_core.writers.destination import Output


@dataclass(frozen=True)
class TableFlags:
    to_table: Annotated[
        str | None, typer.Option(metavar="NAME", help="Load the rows into this table, upserting on custom_id.")
    ] = None
    to_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The table's database, postgresql:// or sqlite:///. Default: ovbatch's own."),
    ] = None
    mix_models: Annotated[
        bool, typer.Option("--mix-models", help="Load vectors even if the table keeps some from another model.")
    ] = False
    keep_column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Keep the table's values in this column, not the input's. Repeatable."),
    ] = None

    def destination(self) -> "TableDestination | None":
        from ovbatch.options.keywords import take_table

        return take_table(dict(vars(self)))

    def output(self, path: str | None, *, inputs: list[str], changed_only: bool = False) -> "Output":
        """The table, or else the file or the folder of -o."""
        if (table := self.destination()) is None:
            from ovbatch_core.writers.folder import open_output

            return open_output(path, inputs=inputs, changed_only=changed_only)
        if path is not None:
            raise UsageError("-o and --to-table both say where the results go; give one of them")
        from ovbatch_core.settings import read_settings
        from ovbatch_core.writers.sql.upsert import TableOutput

        return TableOutput.of(table, read_settings(), changed_only=changed_only)
