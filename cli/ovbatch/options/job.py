"""The flags that describe a job: how to read its input, and how to run its rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ovbatch_core.constants import MAX_PRIORITY, GoldForm, InputKind, Precision, Side
from ovbatch_core.errors import UsageError
from ovbatch_core.readers import READERS

if TYPE_CHECKING:
    from ovbatch.connections.submission import Submission

JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id, as `ovbatch list` shows it.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PrecisionFlag = Annotated[
    Precision, typer.Option(help="The weights and arithmetic to use. auto is float32 only where a decision is close.")
]
OutputPath = Annotated[
    str | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="A .jsonl, .parquet or .csv file, or DIR/ for Parquet parts, here or at s3://. Default: standard output.",
    ),
]


@dataclass(frozen=True)
class InputFlags:
    text_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column that holds the input. It is left out of the output.")
    ] = None
    id_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column that identifies each row, and becomes custom_id.")
    ] = None
    choices_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of choices to score after each row's input.")
    ] = None
    query_column: Annotated[str | None, typer.Option(metavar="NAME", help="The column of queries to rerank by.")] = None
    document_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column with each query's document, or its list of them.")
    ] = None
    kind: Annotated[
        InputKind | None,
        typer.Option(help="What to do with each text. Default: from its column's name and the model."),
    ] = None
    template: Annotated[
        str | None,
        typer.Option(
            help='Make each prompt from the row\'s columns, as in "Summarise: {body}". They stay in the output.'
        ),
    ] = None
    system: Annotated[str | None, typer.Option(help="Make each row a chat that begins with this message.")] = None
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Take only the first N rows.")] = None
    format: Annotated[
        Literal[tuple(READERS)] | None,  # type: ignore[valid-type]
        typer.Option("--input-format", help="The input's format. Default: from its name and content."),
    ] = None
    sheet: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The workbook's sheet. Default: the one that has the needed columns."),
    ] = None
    query: Annotated[
        str | None, typer.Option(metavar="SQL", help="The query to read, when INPUT is a Postgres or SQLite database.")
    ] = None
    file_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Add a column of this name, with the name of each row's file.")
    ] = None
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="The encoding of a file that is not Unicode, such as cp1252.")
    ] = None
    delimiter: Annotated[
        str | None, typer.Option(metavar="CHARACTER", help="The separator of a CSV file. Default: from its header.")
    ] = None
    columns: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="The column names of a CSV file that has no header.")
    ] = None
    no_quotes: Annotated[bool, typer.Option("--no-quotes", help="Read the quotes in a CSV file as ordinary text.")] = (
        False
    )

    def check_delimiter(self) -> None:
        given = self.delimiter
        if given is None or given in ("\\t", "tab"):
            return
        if len(given) != 1 or given in '"\r\n' or not given.isascii():
            raise UsageError(f"--delimiter {given!r} must be one ASCII character other than a quote, or the word tab")


@dataclass(frozen=True)
class DefaultFlags:
    """Request options for the rows that do not give their own."""

    max_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The most tokens to generate. Default: 256; in OpenAI's rows, 16, or 1,024 for a chat.",
        ),
    ] = None
    temperature: Annotated[
        float | None, typer.Option(help="From 0 (greedy) to 2. Default: 0; in OpenAI's rows, 1.")
    ] = None
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens whose probabilities add up to this.")
    ] = None
    top_k: Annotated[int | None, typer.Option(metavar="N", help="Sample from this many of the likeliest tokens.")] = (
        None
    )
    min_p: Annotated[
        float | None, typer.Option(help="Drop tokens less likely than this fraction of the likeliest.")
    ] = None
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, discourages repeats.")] = None
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable.")] = None
    n: Annotated[int | None, typer.Option("--n", metavar="N", help="Completions for each prompt.")] = None
    stop: Annotated[list[str] | None, typer.Option(help="End a completion before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end-of-text token.")] = False
    presence_penalty: Annotated[float | None, typer.Option(help="From -2 to 2, as OpenAI defines it.")] = None
    frequency_penalty: Annotated[float | None, typer.Option(help="From -2 to 2, as OpenAI defines it.")] = None
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Make each answer JSON that follows the schema in this file.")
    ] = None
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Offer each chat the functions in this JSON file.")
    ] = None
    tool_choice: Annotated[
        str | None, typer.Option(metavar="CHOICE", help="auto, required, none, or the name of the function to call.")
    ] = None
    thinking: Annotated[
        Literal["on", "off"] | None, typer.Option(help="Whether a reasoning model thinks first. Default: off.")
    ] = None
    instruction: Annotated[
        str | None, typer.Option(help="What makes a document relevant, for a language model that reranks.")
    ] = None

    def row_fields(self) -> dict[str, Any]:
        """The flags that were given, as the fields of a row."""
        from ovbatch.options.keywords import row_fields

        return row_fields(
            {name: value for name, value in vars(self).items() if value is not None and value is not False}
        )


@dataclass(frozen=True)
class EmbeddingFlags:
    prefix: Annotated[str | None, typer.Option(help='Put this, such as "query: ", before each text to embed.')] = None
    prompt_name: Annotated[str | None, typer.Option(help="Use the model's prompt of this name as the prefix.")] = None
    dimensions: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Cut each vector to this length and renormalise.")
    ] = None
    chunk: Annotated[
        int | None, typer.Option(min=1, metavar="TOKENS", help="Embed each text in chunks of this many tokens.")
    ] = None
    overlap: Annotated[
        int, typer.Option(min=0, metavar="N", help="Tokens that a chunk shares with the one before.")
    ] = 0
    stable_chunks: Annotated[
        bool, typer.Option("--stable-chunks", help="Cut at headings, paragraphs and sentences, as `sync` always does.")
    ] = False


@dataclass(frozen=True)
class LabelFlags:
    question: Annotated[
        str | None, typer.Option(help="Ask this of each text. The answer is one of --labels, or else yes or no.")
    ] = None
    labels: Annotated[str | None, typer.Option(metavar="A,B,...", help="The possible answers to --question.")] = None
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL[=DESCRIPTION]", help="One more label, which may hold commas. Repeatable."),
    ] = None
    questions: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Ask each text all the questions in this JSON file.")
    ] = None
    calibrate: Annotated[
        bool,
        typer.Option("--calibrate", help="Remove the model's bias for each label, measured on a sample of the rows."),
    ] = False


@dataclass(frozen=True)
class GradingFlags:
    gold_column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The column of right answers to grade against. With --questions, QUESTION=NAME.",
        ),
    ] = None
    gold_as: Annotated[
        GoldForm | None, typer.Option(help="How the gold column names a choice or a label. Default: from each value.")
    ] = None
    match: Annotated[
        str | None,
        typer.Option(metavar="HOW", help="Grade generated answers: exact, contains, number, or regex:PATTERN."),
    ] = None
    group_by: Annotated[str | None, typer.Option(metavar="NAME", help="Split the metrics by this column.")] = None


@dataclass(frozen=True)
class JobFlags:
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...")]
    reading: InputFlags
    defaults: DefaultFlags
    embedding: EmbeddingFlags
    labelling: LabelFlags
    grading: GradingFlags
    model: Annotated[
        str | None,
        typer.Option(
            "--model",
            "-m",
            help="A Hugging Face id, a folder, a GGUF file, or a name that a worker serves. Overrides the rows' model.",
        ),
    ] = None
    precision: PrecisionFlag = "exact"
    truncate: Annotated[Side | None, typer.Option(help="Cut a prompt that does not fit, from this side.")] = None
    flatten: Annotated[
        bool, typer.Option("--flatten", help="Give each property of a JSON answer a column of its own.")
    ] = False
    priority: Annotated[
        int, typer.Option(min=-MAX_PRIORITY, max=MAX_PRIORITY, metavar="N", help="Higher priorities run first.")
    ] = 0
    strict: Annotated[bool, typer.Option("--strict", help="Refuse the file if any row is bad.")] = False
    reuse: Annotated[
        str | None, typer.Option(metavar="JOB", help="Copy this job's results for the requests that are unchanged.")
    ] = None

    def submission(self) -> "Submission":
        from ovbatch.connections.submission import Submission
        from ovbatch.options.keywords import job_arguments
        from ovbatch_core.protocol.arguments import parse_arguments

        if self.embedding.overlap and not self.embedding.chunk:
            raise UsageError(f"--overlap {self.embedding.overlap} needs a --chunk that is larger")
        self.reading.check_delimiter()
        arguments = self.defaults.row_fields() | job_arguments(vars(self.reading) | vars(self.labelling))
        arguments |= vars(self.embedding) | vars(self.grading)
        arguments |= {"truncate": self.truncate, "flatten": self.flatten, "reuse": self.reuse}
        options, reading = parse_arguments({name: value for name, value in arguments.items() if value is not None})
        return Submission(
            tuple(self.inputs),
            model=self.model,
            precision=self.precision,
            options=options,
            reading=reading,
            priority=self.priority,
            strict=self.strict,
        )
