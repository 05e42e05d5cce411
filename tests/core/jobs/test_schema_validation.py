from tests.core.jobs.test_reuse import offered


def row(prompt, definition):
    return {"prompt": prompt, "response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


def test_intake_refuses_a_bad_schema_and_warns_once_of_a_keyword(job_fixture, caplog):
    unique = [row("[]", {"uniqueItems": True, "maxItems": count}) for count in (2, 3)]
    job = job_fixture.submit([row("1", {"type": "int"}), *unique])
    assert job.counts.failures == {"invalid_schema": 1}
    refusal, warning = caplog.messages
    assert "line 1: the JSON schema cannot be used: at $.type" in refusal
    assert warning.startswith('line 2, and any row with a schema like it: generation cannot enforce "uniqueItems"')


def test_a_stored_answer_that_breaks_its_schema_is_not_reused(job_fixture):
    rows = [row(answer, {"maximum": 1}) for answer in ("1", "1.5")]
    job = job_fixture.submit(rows, options={"reuse": job_fixture.run(rows).id})
    assert [bool(copy) for copy in offered(job_fixture, job)] == [True, False]
