"""What a client and a server say to each other to follow a job's results. The client keeps the place."""

from pydantic import BaseModel, NonNegativeInt


class Cursor(BaseModel):
    """What has been delivered. Shards end in any order, so no single number can say it."""

    first_open_window: NonNegativeInt = 0
    result_files: dict[int, list[str]] = {}  # of that window and later ones


class ResultPage(BaseModel):
    lines: str  # JSONL
    cursor: Cursor  # unchanged when there is nothing new
