"""Reranks and classifies with sentence-transformers and transformers alone. Run as a module, it stores the values."""

import json

import torch
import transformers
from sentence_transformers import CrossEncoder

from tests.reference import reference_file
from tests.reference.search_cases import DOCUMENTS, LONG_PAIRS, QUERY, REVIEWS
from tests.support.real_models import MS_MARCO, SMOLLM, SST2

_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_TASK = "Given a web search query, retrieve relevant passages that answer the query"


def classified(model, texts):
    """For each text, the score of each label."""
    pipeline = transformers.pipeline("text-classification", model, device="cpu", top_k=None, truncation=True)
    return [{each["label"]: each["score"] for each in scores} for scores in pipeline(texts)]


@torch.no_grad()
def yes_against_no(name, query, documents):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    answers, scores = tokenizer.convert_tokens_to_ids(["yes", "no"]), []
    for document in documents:
        asked = f"<Instruct>: {_TASK}\n<Query>: {query}\n<Document>: {document}"
        turns = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": asked}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        logits = model(**tokenizer(f"{prompt}<think>\n\n</think>\n\n", return_tensors="pt")).logits
        scores.append(logits[0, -1, answers].softmax(0)[0].item())
    return scores


def live_reference():
    cross_encoder = CrossEncoder(MS_MARCO, device="cpu")
    values = {
        "scores": cross_encoder.predict([(QUERY, document) for document in DOCUMENTS]).tolist(),
        "long_pairs": cross_encoder.predict(LONG_PAIRS).tolist(),
        "yes_against_no": yes_against_no(SMOLLM, QUERY, DOCUMENTS),
        "probabilities": classified(SST2, REVIEWS),
    }
    return json.loads(json.dumps(values), parse_float=lambda text: round(float(text), 6))


if __name__ == "__main__":
    reference_file("search").write_text(json.dumps(live_reference()) + "\n")
