"""Takes files through ingest and export in this process, with made-up answers that can be told from their rows."""

import gzip
import hashlib
import json

import numpy as np
import pyarrow as pa

from ovbatch.connections.submission import Submission
from ovbatch_core.domain.jobs import JobOptions
from ovbatch_core.domain.read_options import ReadOptions
from ovbatch_core.domain.results import Generation, Likelihood, Result
from ovbatch_core.jobs.export import Export
from ovbatch_core.jobs.service import JobService
from ovbatch_core.readers.detect import read_rows
from ovbatch_core.writers.destination import Output
from tests.support.made_up_results import finish

WIDTH = 4


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def packed(content, codec):
    return gzip.compress(content) if codec == "gzip" else pa.compress(content, codec, asbytes=True)


def vector_of(text):
    return (np.frombuffer(hashlib.sha256(text.encode()).digest()[:WIDTH], np.uint8) / 7).astype("<f4")


def answer(row):
    """A text's vector comes from its hash, and a prompt's completion is the prompt."""
    fields = row.fields.get("body", row.fields)
    if fields.get("prompt"):
        return Result(row=row.number, generations=(Generation(fields["prompt"], "stop"),))
    if fields.get("choices"):
        likelihoods = tuple(Likelihood(-len(choice), False, 1) for choice in fields["choices"])
        return Result(row=row.number, likelihoods=likelihoods)
    texts = fields.get("input") or [fields["text"]]
    return Result(row=row.number, vectors=tuple(vector_of(text).tobytes() for text in texts))


def answer_in_pieces(row):
    """Each word is a piece."""
    text = row.fields["text"]
    spans = tuple((text.index(word), text.index(word) + len(word)) for word in text.split())
    return Result(row=row.number, spans=spans, vectors=tuple(vector_of(word).tobytes() for word in text.split()))


class JobFixture:
    def __init__(self, folder, backend):
        self.folder, self.backend = folder, backend
        self.warnings = []

    def save(self, name, content):
        """Rows are saved as JSONL, and text as UTF-8."""
        content = jsonl(content) if isinstance(content, list) else content
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def records(self, name, content, **reading):
        self.warnings = []
        return list(read_rows(self.save(name, content), ReadOptions(**reading), warn=self.warnings.append))

    def rows(self, name, content, **reading):
        records = self.records(name, content, **reading)
        assert [record.error for record in records if record.error] == []
        return [record.fields for record in records]

    def submit(self, source, *, options=None, reading=None, model="model", **choices):
        path = self.save("rows.jsonl", source) if isinstance(source, list) else source
        options, reading = JobOptions(**options or {}), ReadOptions(**reading or {})
        submission = Submission(path, model=model, options=options, reading=reading, **choices)
        with submission.open() as opened:
            service = JobService(self.backend)
            return service.submit(submission.new_job(), opened.records(), strict=submission.strict)

    def run(self, source, answer=answer, **choices):
        job = self.submit(source, **choices)
        return finish(self.backend, job, answer, WIDTH if {"text", "input"} & set(job.kinds) else None)

    def export(self, job, output):
        """Into a file of this name, or into an Output."""
        path = self.folder / output if isinstance(output, str) else None
        output = Output(path) if path else output
        output.write(Export(self.backend, job, changed_only=output.changed_only))
        return path

    def results(self, job):
        return [json.loads(line) for line in self.export(job, "out.jsonl").read_text().splitlines()]
