"""Checks a file's rows against the job's grading options, before any of them runs."""

from collections import Counter
from collections.abc import Iterator

from ovbatch_core.domain.jobs import JobOptions, Shape
from ovbatch_core.domain.rows import Record
from ovbatch_core.errors import UsageError
from ovbatch_core.jobs.counts import group_of
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.fields import quote_value
from ovbatch_core.protocol.grading.matching import parse_match

# Each group's counts are kept in the job's row, which every commit writes and every status reads.
MAX_GROUPS = 250
MAX_GROUP_CHARACTERS = 200

_APPLIES_TO = {
    "match": "generated answers",
    "gold_as": "the gold of choices and labels",
    "gold_column": "choices (--choices-column), labels (--question), lists of documents and answers (--match)",
    "group_by": "rows with a metric: a gold, labels or a perplexity",
}


class GradingCheck:
    def __init__(self, options: JobOptions) -> None:
        if options.match is not None:
            parse_match(options.match)
        self._options = options
        self._unhonoured = [name for name in _APPLIES_TO if getattr(options, name) is not None]
        self._has_rows = False
        self._groups: set[str] = set()
        self._warnings: Counter[str] = Counter()
        self._first_places: dict[str, str] = {}

    def add(self, shape: Shape | None, record: Record) -> None:
        """For a row that can run."""
        fields, self._has_rows = record.fields, True
        grader = shapes.grader_of(shape, fields, self._options)
        self._unhonoured = [name for name in self._unhonoured if name not in grader.honours(fields)]
        if warning := grader.warning(fields):
            self._warnings[warning] += 1
            self._first_places.setdefault(warning, record.place)
        if self._options.group_by is not None:
            self._groups.add(group := group_of(fields))
            if len(self._groups) > MAX_GROUPS or len(group) > MAX_GROUP_CHARACTERS:
                raise UsageError(
                    f"{record.place}: --group-by takes up to {MAX_GROUPS} values of up to {MAX_GROUP_CHARACTERS} "
                    f"characters, and {quote_value(self._options.group_by)} goes beyond that; choose another column"
                )

    def require_effect(self) -> None:
        """Refuses an option that applies to none of the rows."""
        for name in self._unhonoured if self._has_rows else ():
            raise UsageError(f"--{name.replace('_', '-')} applies to none of the rows; it is for {_APPLIES_TO[name]}")

    def warnings(self) -> Iterator[str]:
        for warning, rows in self._warnings.items():
            yield f"{self._first_places[warning]}: {warning}, {rows:,} in all"
