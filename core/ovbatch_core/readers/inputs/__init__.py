"""The table of the sources that INPUT can name. `open_input` is the entry point for all of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pkgutil import resolve_name
from typing import NamedTuple

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.locations import scheme_of
from ovbatch_core.readers.inputs.base import Input


class SourceSpec(NamedTuple):
    """Each function gets the paths or URLs as they were typed. The last two are "module:function" in this package."""

    accepts: Callable[[Sequence[str], ReadOptions], bool]
    name: str  # for messages and the job's record, so with no password
    open: str


def _is_database(paths: Sequence[str], options: ReadOptions) -> bool:
    return options.query is not None or (scheme_of(paths[0]) or "").startswith(("postgres", "sqlite"))


# The first that accepts an input reads it.
SOURCES = (
    SourceSpec(_is_database, "query:name_of", "query:open_query"),
    SourceSpec(lambda _paths, _options: True, "files:name_of", "files:open_files"),
)


def input_name(paths: Sequence[str], options: ReadOptions) -> str:
    name: str = resolve_name(f"{__package__}.{_source(paths, options).name}")(paths)
    return name


def open_input(paths: Sequence[str], options: ReadOptions) -> AbstractContextManager[Input]:
    opened: AbstractContextManager[Input] = resolve_name(f"{__package__}.{_source(paths, options).open}")(
        paths, options
    )
    return opened


def _source(paths: Sequence[str], options: ReadOptions) -> SourceSpec:
    return next(source for source in SOURCES if source.accepts(paths, options))
