"""The flags that several commands share, and the means to declare each group of them once."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ovbatch.commands.input_flags import InputFlags
from ovbatch_core.errors import UsageError

if TYPE_CHECKING:
    from ovbatch.commands.worker_flags import SourceFlags
    from ovbatch.submission import Submission
    from ovbatch_worker.engines.device import Device

JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id, as `ovbatch list` shows it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OutputPath = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="A .jsonl, .parquet or .csv file, here or at s3://. Without it, JSONL goes to standard output.",
    ),
]


PrecisionName = Literal["exact", "half", "int8", "int4"]


@dataclass(frozen=True)
class DefaultFlags:
    """Request options for the rows that do not give their own."""

    max_tokens: Annotated[
        int | None,
        typer.Option(help="Tokens to generate. Default: 256; for OpenAI's rows 16, and 1024 in a chat."),
    ] = None
    temperature: Annotated[float | None, typer.Option(help="Default: 0; for OpenAI's rows 1.")] = None
    top_p: Annotated[float | None, typer.Option(help="Sample from the tokens that make up this share.")] = None
    top_k: Annotated[int | None, typer.Option(help="Sample from this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, typer.Option(help="Drop tokens below this share of the likeliest.")] = None
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, discourages repeats.")] = None
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None
    n: Annotated[int | None, typer.Option("--n", help="Completions for each prompt.")] = None
    stop: Annotated[list[str] | None, typer.Option(help="End a completion before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end-of-text token.")] = False
    presence_penalty: Annotated[float | None, typer.Option(help="From -2 to 2, as OpenAI defines it.")] = None
    frequency_penalty: Annotated[float | None, typer.Option(help="From -2 to 2, as OpenAI defines it.")] = None
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Make each answer JSON that follows the schema in this file.")
    ] = None
    thinking: Annotated[
        Literal["on", "off"] | None, typer.Option(help="Whether a reasoning model thinks first. Default: off.")
    ] = None

    def given(self) -> dict[str, Any]:
        """As the fields of a row."""
        options = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        if path := options.pop("json_schema", None):
            options["response_format"] = {"type": "json_schema", "json_schema": {"schema": _read_schema(path)}}
        if thinking := options.pop("thinking", None):
            options["chat_template_kwargs"] = {"enable_thinking": thinking == "on"}
        return options


def _read_schema(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the schema {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"the schema {path} is not valid JSON: {error}") from None


@dataclass(frozen=True)
class EmbeddingFlags:
    prefix: Annotated[str | None, typer.Option(help='Text to put before each text to embed, such as "query: ".')] = None
    prompt_name: Annotated[str | None, typer.Option(help="Use the model's prompt of this name as the prefix.")] = None
    dimensions: Annotated[int | None, typer.Option(min=1, help="Cut each vector to this length and renormalise.")] = (
        None
    )
    chunk: Annotated[
        int | None, typer.Option(min=1, metavar="TOKENS", help="Embed each text in pieces of this many tokens.")
    ] = None
    overlap: Annotated[int, typer.Option(min=0, help="Tokens that a piece shares with the one before.")] = 0

    def __post_init__(self) -> None:
        if self.prefix is not None and self.prompt_name is not None:
            raise UsageError("--prefix and --prompt-name both set the prefix; give one of them")
        if self.overlap and self.overlap >= (self.chunk or 0):
            raise UsageError(f"--overlap {self.overlap} needs a --chunk that is larger")


@dataclass(frozen=True)
class JobFlags:
    input_path: Annotated[
        str,
        typer.Argument(
            metavar="INPUT",
            help="JSONL, JSON, CSV, TSV, Parquet or text, also packed: a path, an s3:// URL, or - for standard input.",
        ),
    ]
    reading: InputFlags
    defaults: DefaultFlags
    embedding: EmbeddingFlags
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            help="A Hugging Face id, a folder, or a worker's name for one. Overrides the rows'.",
        ),
    ] = None
    precision: Annotated[PrecisionName, typer.Option(help="The weights and arithmetic to use.")] = "exact"
    truncate: Annotated[
        Literal["left", "right"] | None, typer.Option(help="Cut a prompt that does not fit, from this side.")
    ] = None
    priority: Annotated[int, typer.Option(min=-1000, max=1000, help="Jobs with a higher one run first.")] = 0
    strict: Annotated[bool, typer.Option("--strict", help="Refuse the file if any row is bad.")] = False
    reuse: Annotated[
        str | None, typer.Option(metavar="JOB", help="Copy this job's results for the requests that are unchanged.")
    ] = None

    def submission(self, source: "SourceFlags | None" = None) -> "Submission":
        from ovbatch.submission import Submission
        from ovbatch_core.jobs import JobOptions

        embedding = dict(vars(self.embedding))
        dimensions = {"dimensions": size} if (size := embedding.pop("dimensions")) else {}
        options = JobOptions(
            defaults=self.defaults.given() | dimensions, truncate=self.truncate, reuse=self.reuse, **embedding
        )
        return Submission(
            self.input_path,
            model=self.model,
            precision=self.precision,
            options=options,
            reading=self.reading.reading(),
            priority=self.priority,
            strict=self.strict,
            **(vars(source) if source else {}),
        )


@dataclass(frozen=True)
class DeviceFlags:
    device: Annotated[str, typer.Option(help="CPU, GPU, or GPU.1 and so on.")] = "CPU"
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads to use. Default: all.")] = None
    cache_gb: Annotated[
        float | None, typer.Option(min=0.001, help="Each engine's cache. Default: from the free memory.")
    ] = None

    def chosen(self) -> "Device":
        from ovbatch_worker.engines.device import Device

        return Device(self.device.upper(), self.threads, self.cache_gb)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer each field of a dataclass parameter as a flag, and hands the command the dataclass."""

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        command(**_gathered(command, values))

    parameters = _spread(command)
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def _is_group(annotation: Any) -> bool:
    return is_dataclass(annotation)


def _spread(owner: Callable[..., Any]) -> list[inspect.Parameter]:
    own, nested = [], []
    for parameter in inspect.signature(owner).parameters.values():
        if _is_group(parameter.annotation):
            nested += _spread(parameter.annotation)
        else:
            own.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    return own + nested


def _gathered(owner: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    kinds = {name: parameter.annotation for name, parameter in inspect.signature(owner).parameters.items()}
    return {name: kind(**_gathered(kind, values)) if _is_group(kind) else values[name] for name, kind in kinds.items()}
