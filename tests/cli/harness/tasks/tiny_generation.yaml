task: tiny_generation
custom_dataset: !function documents.load
dataset_kwargs: {test: prompts.jsonl}
test_split: test
output_type: generate_until
doc_to_text: prompt
doc_to_target: answer
generation_kwargs: {until: ["\n", ",", " 6"], max_gen_toks: 8, do_sample: false}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
metadata: {version: 1}
