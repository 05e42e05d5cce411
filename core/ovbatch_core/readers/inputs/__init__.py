"""The table of the sources that INPUT can name. `open_input` is the entry point for all of them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.readers.inputs import files
from ovbatch_core.readers.inputs.base import Input


class Source(NamedTuple):
    """Each function gets the paths or URLs as they were typed. Only `open` may be slow."""

    accepts: Callable[[Sequence[str], ReadOptions], bool]
    name: Callable[[Sequence[str]], str]  # for messages and the job's record, so with no password
    open: Callable[[Sequence[str], ReadOptions], AbstractContextManager[Input]]


# The first that accepts an input reads it.
SOURCES = (Source(lambda _paths, _options: True, files.name_of, files.open_files),)


def input_name(paths: Sequence[str], options: ReadOptions) -> str:
    return _source(paths, options).name(paths)


def open_input(paths: Sequence[str], options: ReadOptions) -> AbstractContextManager[Input]:
    return _source(paths, options).open(paths, options)


def _source(paths: Sequence[str], options: ReadOptions) -> Source:
    return next(source for source in SOURCES if source.accepts(paths, options))
