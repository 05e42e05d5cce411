# How text becomes tokens: trailing white space, no context, a first token that is spelt out, a split word.
task: tiny_edges
custom_dataset: !function documents.load
dataset_kwargs: {test: pairs.jsonl}
test_split: test
output_type: loglikelihood
doc_to_text: context
doc_to_target: continuation
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
metadata: {version: 1}
