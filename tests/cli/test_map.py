"""`Client.map` on each library's frames. A row's expected result is that of the same text through `submit`."""

import json
import signal
import subprocess
import sys
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ovbatch
from ovbatch.terminal.progress import Display

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("map")]

TEXTS = ["one", "the second", "3", "a fourth text", "five five"]
COMMON = ["truncated", "prompt_tokens", "completion_tokens", "error_code", "error_message"]
SCORES = ["logprob", "scored_tokens", "perplexity", *COMMON]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OVBATCH_HOME", str(tmp_path_factory.mktemp("home")))
        with ovbatch.Client() as client:
            yield client


@pytest.fixture(scope="module")
def scores_of(client, tiny_model):
    def scores(texts):
        job = client.wait(client.submit([{"text": text} for text in texts], model=tiny_model))
        return pytest.approx(client.results(job)["logprob"].to_pylist(), abs=1e-3)

    return scores


def test_a_dotted_name_reaches_into_a_frames_column(client, tiny_model, scores_of):
    frame = pl.DataFrame({"doc": [{"body": text} for text in TEXTS]})
    mapped = client.map(frame, model=tiny_model, text_column="doc.body", progress=False)
    assert mapped.columns == ["doc", *SCORES]
    assert mapped["logprob"].to_list() == scores_of(TEXTS)


def test_a_pandas_frame_keeps_its_index_and_its_columns(client, tiny_model, scores_of, capsys):
    index = pd.MultiIndex.from_tuples([("b", 1), ("a", 1), ("b", 1), ("a", 0), ("b", 1)], names=["shop", "day"])
    columns = {
        7: pd.Categorical(TEXTS),
        "mixed": [1, "a", {"b": 2}, object(), None],
        ("a", "b"): np.arange(5, dtype="complex64"),
        "row": pd.period_range("2020", periods=5, freq="M"),
    }
    frame = pd.DataFrame(columns, index=index)
    frame.attrs["source"] = "a survey"
    before = frame.copy()
    mapped = client.map(frame, model=tiny_model, text_column=7)
    assert list(mapped.columns) == [*columns, *SCORES]
    pd.testing.assert_frame_equal(mapped.iloc[:, :4], before)
    pd.testing.assert_frame_equal(frame, before)
    assert mapped.attrs == {"source": "a survey"}
    assert mapped["logprob"].tolist() == scores_of(TEXTS)
    assert "5 of 5 succeeded" in capsys.readouterr().err


def test_a_template_gets_pandas_values_as_they_are_printed(client, tiny_model, scores_of):
    frame = pd.DataFrame(
        {
            "day": pd.to_datetime(["2024-05-06", None]),
            "share": np.array([0.1, np.nan], "float32"),
            "count": pd.array([pd.NA, 4], "Int64"),
            "response": [Decimal("1.50"), np.array(["a", "b"], object)],
        }
    )
    mapped = client.map(frame, model=tiny_model, template="{day}|{share}|{count}|{response}", kind="score")
    assert list(mapped.columns) == [*frame.columns, *SCORES]
    assert mapped["logprob"].tolist() == scores_of(["2024-05-06 00:00:00|0.1||1.50", '||4|["a","b"]'])


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Object])
def test_a_polars_frame(client, tiny_model, scores_of, dtype):
    frame = pl.DataFrame([pl.Series("text", TEXTS, dtype), pl.Series("things", [object()] * 5, pl.Object)])
    mapped = client.map(frame, model=tiny_model, limit=4)
    assert mapped.columns == ["text", "things", *SCORES]
    assert mapped.dtypes[:2] == frame.dtypes
    assert mapped["logprob"].to_list() == scores_of(TEXTS[:4])


def test_an_arrow_table(client, tiny_model, scores_of):
    table = pa.table({"Text": pa.array(TEXTS).dictionary_encode()}, metadata={"source": "a survey"})
    mapped = client.map(table, model=tiny_model, limit=3)
    assert mapped.select(["Text"]).equals(table[:3], check_metadata=True)
    assert mapped["logprob"].to_pylist() == scores_of(TEXTS[:3])


def test_a_shuffled_dataset_keeps_its_order_its_features_and_its_own_label(client, tiny_model):
    dataset = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 0, 1, 1]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["a", "b"])).shuffle(seed=1).select([3, 0, 2, 1])
    asking = {"model": tiny_model, "question": "Which?", "labels": {"a": "x", "b": "y"}}
    with pytest.warns(UserWarning, match="label is in result_label"):
        mapped = client.map(dataset, **asking, limit=3)
    assert mapped.select_columns(["text", "label"]).to_list() == dataset.to_list()[:3]
    assert mapped.features["label"] == dataset.features["label"]
    expected = client.results(client.wait(client.submit([{"text": text} for text in mapped["text"]], **asking)))
    assert list(mapped["result_label"]) == expected["label"].to_pylist()
    assert list(mapped["probabilities"]) == [pytest.approx(p, abs=1e-4) for p in expected["probabilities"].to_pylist()]


def test_failed_rows_are_warned_of_and_a_second_map_overwrites_nothing(client, tiny_model):
    frame = pd.DataFrame({"prompt": ["a", None, "b" * 500, "c"], "max_tokens": [1, 1, None, 3]}, index=[5, 5, 5, 5])
    with pytest.warns(UserWarning, match=r"2 of 4 rows of batch_\w+ failed.*line 2"):
        first = client.map(frame, model=tiny_model, ignore_eos=True)
    assert first["error_code"].isna().tolist() == [True, False, False, True]
    assert first["completion_tokens"].iloc[[0, 3]].tolist() == [1, 3]
    with pytest.warns(UserWarning, match="completion is in result_completion"):
        second = client.map(first.iloc[[0, 3]], model=tiny_model, ignore_eos=True)
    pd.testing.assert_frame_equal(second[first.columns], first.iloc[[0, 3]])


def test_an_estimate_and_a_followed_job(client, tiny_model):
    rows = [{"prompt": f"row\u2028{number}", "note": f"a\u2028{number}"} for number in range(6)]
    options = {"model": tiny_model, "max_tokens": 2, "ignore_eos": True}
    estimate = client.map(pd.DataFrame(rows), **options, estimate=True)
    assert (estimate.rows, estimate.output_tokens) == (6, 12)
    followed = client.follow(client.wait(client.submit(rows, **options)))
    assert sorted(row["note"] for row in followed) == [row["note"] for row in rows]


def test_openai_lines_get_their_response(client, tiny_model):
    body = {"model": tiny_model, "prompt": "a", "max_tokens": 1}
    frame = pd.DataFrame([{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body}])
    assert json.loads(client.map(frame)["response"][0])["object"] == "text_completion"


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table, datasets.Dataset.from_dict])
def test_an_empty_frame_gets_the_columns_with_no_model(client, make):
    mapped = client.map(frame := make({"text": []}), model="nothing", question="Is it?")
    assert (type(mapped), len(mapped)) == (type(frame), 0)
    names = mapped.columns if hasattr(mapped, "dtypes") else mapped.column_names
    assert list(names) == ["text", "label", "confidence", "probabilities", *COMMON]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pl.LazyFrame({"text": ["a"]}), "this is a LazyFrame"),
        (pd.DataFrame({"body": ["a"]}), 'the columns are "body"'),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns are named 'text'"),
        (pd.DataFrame({"text": ["a", object()]}), "row 1 is not"),
    ],
)
def test_what_cannot_be_read_is_refused(client, frame, message):
    with pytest.raises(ovbatch.OvbatchError, match=message):
        client.map(frame, model="nothing")


def test_a_column_that_looks_like_an_option_is_warned_of(client, tiny_model, caplog):
    client.map(pa.table({"prompt": ["a"], "max_new_tokens": [1]}), model=tiny_model, max_tokens=1)
    assert caplog.text.count('did you mean the option "max_tokens"') == 1


@pytest.fixture
def interruptible():
    """SIGINT raises KeyboardInterrupt, even in a test run that a shell started in the background."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("interruptible")
def test_an_interrupted_map_goes_on_in_the_same_client_and_in_a_new_one(client, tiny_model, monkeypatch):
    frame = pd.DataFrame({"prompt": [f"{number:060}" for number in range(600)]})
    options = {"model": tiny_model, "max_tokens": 40, "ignore_eos": True}
    seen, update = [], Display.update

    def interrupt_after_a_commit(display, progress):
        update(display, progress)
        seen.append(progress.batch)
        if progress.batch.finished_rows > seen[0].finished_rows:
            signal.raise_signal(signal.SIGINT)

    starts = []
    for _ in range(2):
        seen.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Display, "update", interrupt_after_a_commit)
            with pytest.raises(KeyboardInterrupt):
                client.map(frame, **options)
        starts.append(seen[0])
    assert starts[0].id == starts[1].id
    assert starts[0].finished_rows == 0 < starts[1].finished_rows < len(frame)
    with ovbatch.Client() as other:
        assert other.map(frame, **options)["completion_tokens"].tolist() == [40] * len(frame)
    assert client.status(starts[0]).request_counts.completed == len(frame)


def test_it_needs_none_of_the_libraries(client, tiny_model):
    code = """import sys
import ovbatch, pyarrow
client = ovbatch.Client()
libraries = {"pandas", "polars", "datasets", "IPython"}
assert not libraries & set(sys.modules)
class Absent:  # pyarrow imports pandas wherever it can
    def find_spec(name, *_):
        if name in libraries:
            raise ImportError(name)
sys.meta_path.insert(0, Absent)
with client:
    print(client.map(pyarrow.table({"text": ["ab"]}), model=sys.argv[1], progress=False).column_names[1])
"""
    done = subprocess.run([sys.executable, "-c", code, tiny_model], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("logprob\n", "")
