import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from tests.api.serving import completions
from tests.support.command_line import parse_jsonl

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium: install the package chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A tab that fails the test on any error, or any request to another origin."""
    with browser.new_context(http_credentials={"username": "anyone", "password": "open-sesame"}) as context:
        page, complaints, origins = context.new_page(), [], set()
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
    assert not complaints
    assert len(origins) == 1


def test_the_page_follows_a_job_by_itself_and_downloads_its_results(server, page):
    page.goto(server.url)
    expect(page.locator("#workers")).to_contain_text("gpt2")
    batch = server.create([*completions(2), "{oops"], strict=False)
    row = page.locator("#jobs tr", has_text=batch.id)
    for text in ("completed", "3 of 3 rows", "1 invalid_json"):
        expect(row).to_contain_text(text)
    expect(page.locator("#plot rect").last).to_be_visible()
    with page.expect_download() as download:
        row.get_by_text("JSONL", exact=True).click()
    assert len(parse_jsonl(download.value.path().read_text())) == 3


def test_the_page_cancels_a_job_behind_the_key_and_shows_its_name_as_text(guarded, page):
    name = "<img src=x onerror=alert(1)>.jsonl"
    file = guarded.upload(completions(1, "stalled"), name)
    batch = guarded.sdk.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(guarded.url)
    row = page.locator("#jobs tr", has_text=batch.id)
    expect(row).to_contain_text(name)
    row.get_by_role("button", name="Cancel").click()
    expect(row).to_contain_text("cancelled")
    assert page.locator("img").count() == 0


def test_the_openapi_page_needs_nothing_from_outside(server, page):
    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/v1/chat/completions").first).to_be_visible()


def test_the_metrics_give_each_models_waiting_work(guarded):
    def samples():
        families = text_string_to_metric_families(guarded.http.get("/metrics").text)
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    waiting = ("ovbatch_waiting_rows", "stalled", "exact")
    for batch in guarded.sdk.batches.list():
        guarded.sdk.batches.cancel(batch.id)
    assert samples()[waiting] == 0
    guarded.reach(guarded.create(completions(7, "stalled")), "in_progress")
    after = samples()
    assert (after[waiting], after["ovbatch_workers", "stalled", "exact"], after["ovbatch_jobs", "in_progress"]) == (
        7,
        1,
        1,
    )
    assert after["ovbatch_http_request_seconds_count", "/v1/batches/{batch_id}", "200"] > 0
