"""Lists the flags of a command that has many under headings, by what they are for."""

from typing import Any

from typer.core import TyperCommand

# By the names of the parameters. A flag that is not here comes first, under "Options".
SECTIONS = {
    "Model and output": "model precision output estimate limit strict reuse priority",
    "Choosing the input": "text_column template system kind id_column truncate",
    "Labels": "question labels label questions calibrate",
    "JSON answers and tool calls": "json_schema flatten tools tool_choice",
    "Generation (a row's own options win)": (
        "max_tokens temperature top_p top_k min_p seed n stop ignore_eos "
        "repetition_penalty presence_penalty frequency_penalty thinking"
    ),
    "Embeddings": "prefix prompt_name dimensions chunk overlap stable_chunks",
    "Reranking": "query_column document_column instruction",
    "Multiple choice and grading": "choices_column gold_column gold_as match group_by",
    "Reading the input": "format sheet query file_column encoding delimiter columns no_quotes",
    "Writing to a database table": "to_table to_url keep_column mix_models",
    "Device and model loading": "device threads cache_gb base trust_remote_code",
}


class SectionedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Typer has headings only in its boxed layout, which cuts long flags short at 80 columns."""
        options = (each for each in self.get_params(ctx) if each.param_type_name == "option")
        records = {option.name: record for option in options if (record := option.get_help_record(ctx))}
        sections = {
            heading: [records.pop(name) for name in names.split() if name in records]
            for heading, names in SECTIONS.items()
        }
        for heading, lines in {"Options": list(records.values()), **sections}.items():
            if lines:
                with formatter.section(heading):
                    formatter.write_dl(lines, col_max=24)
