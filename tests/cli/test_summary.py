import re


def figures(cli, rows, model):
    summary = cli("run", cli.write(rows), "-m", model).stderr
    found = re.findall(r"(\d+) (in|out)\b", summary) + [
        (count, name) for name, count in re.findall(r"(computed|saved|skipped|repeated) +(?:about )?(\d+)", summary)
    ]
    return {"saved": 0} | {name: int(count) for count, name in found}


def test_the_token_counts_add_up(cli, tiny_model):
    rows = [{"prompt": prompt, "max_tokens": 3, "ignore_eos": True, "logprobs": 0} for prompt in ("abcd", "abce")]
    counts = figures(cli, [*rows, rows[0]], tiny_model)
    # Two last tokens and a copied row of 4 + 3 are skipped, and "abc" is shared.
    assert counts == {"in": 12, "out": 9, "computed": 9, "saved": 3, "skipped": 2 + 7}
    counts = figures(cli, [rows[0] | {"n": 3}], tiny_model)
    assert counts["in"] + counts["out"] + counts["repeated"] == counts["computed"] + counts["saved"]


def test_answers_that_were_cut_off_get_the_command_that_mends_them(cli, tiny_model):
    answer = {"type": "json_schema", "json_schema": {"name": "letters", "schema": {"const": "abc"}}}
    rows = cli.write([{"prompt": "a", "max_tokens": 2, "response_format": answer}])
    report = cli("run", rows, "-m", tiny_model, status=3).stderr
    job_id = re.search(r"hint .*`ovbatch retry (\w+) --max-tokens N`", report)[1]
    assert "hint" not in cli("retry", job_id, "--max-tokens", 20).stderr


def test_one_label_for_every_row_gets_a_hint_and_no_standard_error(cli, tiny_model):
    asked = ("--question", "Which?", "--labels", "a,b", "--gold-column", "gold")
    given = cli.run([{"text": "same", "gold": "a"}], tiny_model, *asked)[0]["label"]

    def report(gold):
        return cli("run", cli.write([{"text": "same", "gold": gold}] * 20), "-m", tiny_model, *asked).stderr

    all_wrong = report("b" if given == "a" else "a")
    assert f'every row\'s label is "{given}"; if that is wrong, try --calibrate' in all_wrong
    assert re.search(r"accuracy +0\.0000, over 20 rows", all_wrong)
    assert "--calibrate" not in report(given)
