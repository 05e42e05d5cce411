import random

import openai
import pytest

from tests.api.serving import completions
from tests.support.command_line import wait_until


def stored_uploads(server):
    return {folder.name for folder in (server.cli.folder / "home/storage/files").glob("*")}


def test_a_file_of_several_parts_comes_back_byte_for_byte_until_it_is_deleted(guarded):
    content = random.Random(0).randbytes(18_000_000)
    file = guarded.sdk.files.create(file=("big.bin", content), purpose="batch")
    assert (file.bytes, file.filename, file.purpose, file.status) == (len(content), "big.bin", "batch", "processed")
    assert guarded.sdk.files.retrieve(file.id) == file
    assert guarded.sdk.files.content(file.id).content == content
    assert guarded.sdk.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        guarded.sdk.files.content(file.id)
    wait_until(lambda: file.id not in stored_uploads(guarded), "the storage to be freed")


def test_files_are_listed_in_pages_even_by_a_loop_that_deletes_them(guarded):
    ids = [guarded.upload(["{}"]).id for _ in range(5)]
    assert [file.id for file in guarded.sdk.files.list(order="asc", limit=2, after=ids[0])] == ids[1:]
    assert not guarded.sdk.files.list(purpose="fine-tune").data
    deleted = [guarded.sdk.files.delete(file.id).id for file in guarded.sdk.files.list(limit=2, purpose="batch")]
    assert deleted[:5] == ids[::-1]
    assert not guarded.sdk.files.list(purpose="batch").data


def test_a_file_goes_when_it_expires(guarded):
    lifetime = {"anchor": "created_at", "seconds": 1}
    file = guarded.sdk.files.create(file=("brief.jsonl", b"{}"), purpose="batch", expires_after=lifetime)
    assert file.expires_at == file.created_at + 1
    wait_until(lambda: file.id not in stored_uploads(guarded), "the file to expire")
    assert guarded.http.get(f"/v1/files/{file.id}").status_code == 404


def test_an_output_file_is_a_file_like_any_other(server):
    batch = server.run(completions(2), output_expires_after={"anchor": "created_at", "seconds": 3600})
    content = server.sdk.files.content(batch.output_file_id).content
    listed = server.sdk.files.list(purpose="batch_output").data[0]
    assert listed == server.sdk.files.retrieve(batch.output_file_id)
    assert (listed.bytes, listed.expires_at) == (len(content), batch.completed_at + 3600)
    with pytest.raises(openai.BadRequestError, match="holds the results"):
        server.sdk.batches.create(input_file_id=listed.id, endpoint="/v1/completions", completion_window="24h")
    server.sdk.files.delete(listed.id)
    assert listed.id not in [file.id for file in server.sdk.files.list()]
    assert server.http.get(f"/v1/files/{listed.id}/content").status_code == 404


def test_a_file_name_stays_text_in_the_headers(guarded):
    file = guarded.upload(["{}"], name="../résumé; a=b.html")
    headers = guarded.http.get(f"/v1/files/{file.id}/content").headers
    assert file.filename == "résumé; a=b.html"
    assert headers["content-disposition"] == "attachment; filename*=UTF-8''r%C3%A9sum%C3%A9%3B%20a%3Db.html"
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/octet-stream", "nosniff")


_CUT_OFF = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n{}'


@pytest.mark.parametrize(
    ("upload", "message"),
    [
        ({"json": {"file": "rows.jsonl"}}, "curl -F"),
        ({"files": {"file": ("a.jsonl", b"{}")}}, '"purpose" is missing'),
        ({"files": {"file": ("a.jsonl", b"{}")}, "data": {"purpose": "fine-tune"}}, "'batch'"),
        ({"files": {"file": ("a.jsonl", b"")}, "data": {"purpose": "batch"}}, "a.jsonl is empty"),
        ({"files": {"rows": ("a.jsonl", b"{}")}, "data": {"purpose": "batch"}}, 'no part named "file"'),
        ({"files": [("file", ("a", b"{}")), ("file", ("b", b"{}"))]}, "two files"),
        ({"content": _CUT_OFF, "headers": {"content-type": "multipart/form-data; boundary=b"}}, "ends before"),
    ],
)
def test_a_bad_upload_is_refused_and_leaves_nothing(guarded, upload, message):
    before = stored_uploads(guarded)
    response = guarded.http.post("/v1/files", **upload)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    assert stored_uploads(guarded) <= before
    assert guarded.count("files", "state = 'arriving'") == 0
