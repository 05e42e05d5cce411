"""Writes what the generation pipeline reads besides the graph: end tokens, and a vocabulary for grammars."""

import json
from typing import Any

import numpy as np
import openvino as ov
import openvino.opset15 as op
from openvino_tokenizers import convert_tokenizer

from ovbatch_worker.models.prepared import PreparedModel
from ovbatch_worker.models.tokenizer import Tokenizer


def write_pipeline_files(model: PreparedModel, transformers_tokenizer: Any) -> None:
    # The pipeline would take the model's own sampling settings for defaults, so they are left out.
    generation = {"eos_token_id": sorted(model.end_tokens)} if model.end_tokens else {}
    (model.folder / "generation_config.json").write_text(json.dumps(generation))

    encoder, decoder = convert_tokenizer(transformers_tokenizer, with_detokenizer=True)
    tokenizer = Tokenizer(model)
    # A grammar never picks an empty piece. It must not pick a special token, which adds nothing to the text.
    barred = tokenizer.special_tokens - {transformers_tokenizer.eos_token_id}
    tokens = range(model.vocabulary_size)
    _set_vocabulary(decoder, [b"" if token in barred else tokenizer.token_bytes(token) for token in tokens])
    ov.save_model(encoder, model.folder / "openvino_tokenizer.xml")
    ov.save_model(decoder, model.folder / "openvino_detokenizer.xml")


def _set_vocabulary(decoder: ov.Model, pieces: list[bytes]) -> None:
    """Grammars match these pieces as they stand, so SentencePiece's "▁" and "<0x41>" would match nothing."""
    lengths = np.array([len(piece) for piece in pieces], np.int32)
    ends = np.cumsum(lengths, dtype=np.int32)
    packed = (ends - lengths, ends, np.frombuffer(b"".join(pieces), np.uint8))
    for node in decoder.get_ops():
        if node.get_type_name() == "VocabDecoder":
            for port, values in enumerate(packed, 1):
                node.input(port).replace_source_output(op.constant(values.copy()).output(0))
