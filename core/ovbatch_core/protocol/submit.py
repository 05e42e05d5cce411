"""What a client and a server say to each other to make a job of an uploaded file, as the command line would."""

from pydantic import BaseModel, Field, model_validator

from ovbatch_core.constants import MAX_PRIORITY, Precision
from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol.arguments import JOB_AND_FILE_ARGUMENTS
from ovbatch_core.protocol.openai.batch import Batch


class SubmitRequest(BaseModel):
    input_file_id: str
    is_record_file: bool = False  # the client has read an input that is not one file, and uploaded its records
    reading: ReadOptions
    strict: bool
    input_name: str = Field(pattern=r"^[^\x00]*$")
    model: str | None = None
    precision: Precision = "exact"
    options: JobOptions = JobOptions()
    priority: int = Field(default=0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    resume_key: str | None = Field(default=None, pattern=r"^[^\x00]*$")

    @model_validator(mode="after")
    def _check_columns(self) -> "SubmitRequest":
        for name in JOB_AND_FILE_ARGUMENTS:
            if getattr(self.reading, name) != getattr(self.options, name):
                raise ValueError(f"reading and options must have the same {name}")
        return self


class SubmitResponse(BaseModel):
    batch: Batch
    warnings: list[str]  # what the command would have logged, had it read the file itself


def check_options(options: JobOptions) -> None:
    if options.prefix is not None and options.prompt_name is not None:
        raise UsageError("--prefix and --prompt-name both set the prefix; give one of them")
    if options.chunk and options.overlap >= options.chunk:
        raise UsageError(f"--overlap {options.overlap} needs a --chunk that is larger")
    if options.stable_chunks and not options.chunk:
        raise UsageError("--stable-chunks needs --chunk")


def for_input(options: JobOptions, reading: ReadOptions) -> JobOptions:
    """With what the workers must know of how the input was read."""
    chosen = {"text_kind": reading.kind} if reading.kind in ("embed", "score") else {}
    return options.model_copy(update=chosen | {"text_column": reading.text_column})
