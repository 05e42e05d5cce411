PYTHON ?= python3
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
PIP := -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-peers reference docs lint servers

demo: .venv/.installed ## Score and complete the examples on a real model
	.venv/bin/ovbatch run examples/questions.jsonl --model $(MODEL) -o build/demo/questions.jsonl
	.venv/bin/ovbatch run examples/prompts.jsonl --model $(MODEL) --max-tokens 48 -o build/demo/prompts.jsonl
	@.venv/bin/python examples/show.py build/demo

test: .venv/.dev servers ## Every test that needs no PyTorch
	.venv/bin/pytest $(TESTS)

test-peers: .venv-peers/.installed ## Live comparisons with transformers and the other references
	.venv-peers/bin/pytest tests/peers $(TESTS)

reference: .venv-peers/.installed ## Write the stored reference values again
	.venv-peers/bin/python -m tests.peers.reference

docs: .venv/.installed ## Write the reference of commands and settings again
	.venv/bin/python docs/make_reference.py > docs/reference.md

lint: .venv/.dev
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

servers:
	@.ci/servers

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP) --editable .
	@touch $@

.venv/.dev: .venv/.installed
	.venv/bin/python $(PIP) --editable '.[dev]'
	@touch $@

.venv-peers/.installed: pyproject.toml constraints.txt tests/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python $(PIP) torch==2.13.0
	.venv-peers/bin/python $(PIP) --editable '.[eval,compress]' --requirement tests/peers/requirements.txt
	@# Its dependencies include torchvision, which would swap a CPU build of PyTorch for a CUDA one of 5 GB.
	.venv-peers/bin/python $(PIP) --no-deps 'optimum-intel>=2.2,<3'
	@touch $@
