"""Writes what the generation pipeline reads besides the graph."""

import json

from ovbatch_worker.models.prepared import PreparedModel


def write_pipeline_files(model: PreparedModel) -> None:
    # The pipeline would take the model's own sampling settings for defaults, so they are left out.
    generation = {"eos_token_id": sorted(model.end_tokens)} if model.end_tokens else {}
    (model.folder / "generation_config.json").write_text(json.dumps(generation))
