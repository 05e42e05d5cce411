"""What a client and a server say to each other to make a job of an uploaded file, as the command line would."""

from pydantic import BaseModel

from ovbatch_core.readers import Reading
from ovbatch_core.rows.openai_batch import Batch
from ovbatch_core.store.jobs import NewJob


class Order(BaseModel):
    input_file_id: str
    reading: Reading
    job: NewJob
    strict: bool


class Receipt(BaseModel):
    batch: Batch
    warnings: list[str]  # what the command would have logged, had it read the file itself
