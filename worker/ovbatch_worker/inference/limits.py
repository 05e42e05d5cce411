"""Refuses a row whose plan or result would take a worker's memory, though each of its parts is within the limits."""

from ovbatch_core.errors import ErrorCode, RowError

# Each is meant to keep a run under 2 GB, which benchmarks/heavy_rows.py checks.
MAX_TOKENS = 50_000_000
MAX_ECHOED_CHARACTERS = 128_000_000
MAX_ECHOED_LOGPROBS = 1_000_000
MAX_CHUNKS = 65_536
MAX_CHUNK_VALUES = 16_000_000


def check_size(size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise RowError(ErrorCode.INVALID_VALUE, f"the row comes to more than {limit:,} {unit}; split it into several")
