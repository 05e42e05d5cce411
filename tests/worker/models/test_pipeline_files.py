"""The generation pipeline can follow a grammar with each kind of tokenizer."""

import numpy as np
import openvino as ov
import openvino_genai as genai
import pytest

from ovbatch_worker.models.cache import prepare
from ovbatch_worker.models.tokenizer import Tokenizer
from tests.worker.models.tiny import byte_tokenizer, sentencepiece_tokenizer, tiny_llama


@pytest.mark.parametrize("saved", [byte_tokenizer, sentencepiece_tokenizer])
def test_a_grammar_reaches_spaces_and_bytes_and_no_special_token(saved, tmp_path, cache):
    model = prepare(str(tiny_llama(tmp_path / "model", tokenizer=saved())), cache)
    tokenizer, text = Tokenizer(model), "the Ä " + "<s>" * 6
    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks = 8
    pipeline = genai.ContinuousBatchingPipeline(model.folder, scheduler, "CPU")
    grammar = genai.StructuredOutputConfig(regex=text)
    settings = genai.GenerationConfig(max_new_tokens=40, do_sample=True, structured_output_config=grammar)

    [result] = pipeline.generate([ov.Tensor(np.array([[5, 6]]))], [settings])
    *written, last = result.m_generation_ids[0]
    assert b"".join(map(tokenizer.token_bytes, written)).decode() == text
    assert not tokenizer.special_tokens & set(written)
    assert last in model.end_tokens
