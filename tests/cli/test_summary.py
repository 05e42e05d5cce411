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
