"""Draws a random sample of an input's rows, and measures how much work all of them are."""

import heapq
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee

from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.requests import Request
from ovbatch_core.domain.rows import Fields, Record
from ovbatch_core.errors import RowError
from ovbatch_core.jobs.ingest import WINDOW_BYTES, WINDOW_ROWS
from ovbatch_core.jobs.sharding import distinct_tokens
from ovbatch_core.jobs.validation import RowValidator
from ovbatch_core.readers.mapping.mapper import ColumnMapper


@dataclass
class Workload:
    """In the tokens that are estimated with no tokenizer, so only the ratio of two workloads means anything."""

    rows: int = 0
    distinct_rows: int = 0
    input_tokens: float = 0
    unshared_tokens: float = 0  # with each common prefix counted once

    def add_window(self, requests: Sequence[Request], options: JobOptions) -> None:
        costs = [request.input_cost(options) for request in requests]
        unshared = list(distinct_tokens(requests, costs))
        self.rows += len(requests)
        self.distinct_rows += len(unshared)
        self.input_tokens += sum(cost.prefix_tokens + cost.own_tokens for cost in costs)
        self.unshared_tokens += sum(unshared)


def draw_sample(
    records: Iterable[Record], mapper: ColumnMapper, validator: RowValidator, options: JobOptions, size: int
) -> tuple[list[tuple[Fields, Request]], Workload]:
    """Valid rows as the file has them, in random order so that any run of them is a sample; and the whole workload."""
    workload = Workload()

    def valid_rows() -> Iterator[tuple[Fields, Request]]:
        window, characters = list[Request](), 0
        to_map, as_given = tee(records)
        for record, given in zip(mapper.map_records(to_map), as_given, strict=False):
            if not isinstance(request := validator.validate(record), RowError):
                yield given.fields, request
                window.append(request)
                characters += len(str(record.fields))
            if len(window) >= WINDOW_ROWS or characters >= WINDOW_BYTES:
                workload.add_window(window, options)
                window, characters = [], 0
        workload.add_window(window, options)

    # With no seed: a worker that stays up would have the same sample in its prefix cache the next time.
    return heapq.nsmallest(size, valid_rows(), key=lambda _: random.random()), workload
