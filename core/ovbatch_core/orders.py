"""What a client and a server say to each other to make a job of an uploaded file, as the command line would."""

from pydantic import BaseModel, Field

from ovbatch_core.jobs import JobOptions
from ovbatch_core.literals import MAX_PRIORITY, Precision
from ovbatch_core.readers import Reading
from ovbatch_core.rows.openai_batch import Batch


class Order(BaseModel):
    input_file_id: str
    reading: Reading
    strict: bool
    input_name: str = Field(pattern=r"^[^\x00]*$")
    model: str | None = None
    precision: Precision = "exact"
    options: JobOptions = JobOptions()
    priority: int = Field(default=0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    resume_key: str | None = Field(default=None, pattern=r"^[^\x00]*$")


class Receipt(BaseModel):
    batch: Batch
    warnings: list[str]  # what the command would have logged, had it read the file itself
