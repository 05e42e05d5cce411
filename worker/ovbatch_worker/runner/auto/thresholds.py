"""Which drafts to compute again, by the drift that has been measured on those before them."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from ovbatch_worker.runner.auto.margins import Comparison, Kind, has_changed

Check = Literal["sampled", "close", "audited"]
"""Why a draft is computed again."""

SAMPLE_ROWS = 32
AUDIT_ONE_IN = 50
# The largest drift so far grows with the job, as its chances of a rare one do. This is the room above it.
SAFETY_FACTOR = 1.25


class Thresholds:
    """One for each kind of decision. They only ever widen."""

    def __init__(self) -> None:
        self._rows = Counter[Kind]()
        self._thresholds = defaultdict[Kind, float](float)

    def __getitem__(self, kind: Kind) -> float:
        """Infinite until enough rows are measured."""
        return self._thresholds[kind] if self._rows[kind] >= SAMPLE_ROWS else math.inf

    def measure(self, draft: Sequence[Comparison], exact: Sequence[Comparison], check: Check) -> None:
        """A change that only the audit found shows that the sample was too kind, so it counts double."""
        factor = SAFETY_FACTOR * (2 if check == "audited" and has_changed(draft, exact) else 1)
        for one, other in zip(draft, exact, strict=True):
            wanted = one.drift_to(other) * (SAFETY_FACTOR if one.outcome == other.outcome else factor)
            self._thresholds[one.kind] = max(self._thresholds[one.kind], wanted)
        self._rows.update({one.kind for one in draft})

    def is_close(self, draft: Sequence[Comparison]) -> bool:
        return any(one.margin <= self[one.kind] for one in draft)

    def select(self, drafts: Mapping[int, Sequence[Comparison]]) -> dict[int, Check]:
        """The rows to compute next. Ask again once they are measured; when there are none, the other drafts stand."""
        if sample := self._sample(drafts):
            return dict.fromkeys(sample, "sampled")
        checks: dict[int, Check] = {row: "audited" for row in drafts if is_audited(row)}
        return checks | {row: "close" for row, draft in drafts.items() if self.is_close(draft)}

    def _sample(self, drafts: Mapping[int, Sequence[Comparison]]) -> list[int]:
        """The closest rows, since most of them would be computed again anyway."""
        margins = {row: min(one.margin for one in draft) for row, draft in drafts.items()}
        sample, rows = [], self._rows.copy()
        for row in sorted(margins, key=margins.__getitem__):
            kinds = {one.kind for one in drafts[row]}
            if any(rows[kind] < SAMPLE_ROWS for kind in kinds):
                sample.append(row)
                rows.update(kinds)
        return sample


def is_audited(row: int) -> bool:
    """By a hash, since a file may repeat a pattern every so many rows."""
    digest = hashlib.blake2b(row.to_bytes(8, "little"), digest_size=8).digest()
    return int.from_bytes(digest, "little") % AUDIT_ONE_IN == 0
