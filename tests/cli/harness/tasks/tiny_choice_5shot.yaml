include: tiny_choice.yaml
task: tiny_choice_5shot
num_fewshot: 5
