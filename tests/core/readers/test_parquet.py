from datetime import date, datetime, time, timedelta
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ovbatch_core.errors import UsageError
from tests.support.job_fixture import packed

MOMENT = datetime(2024, 2, 29, 12, 30)
COLUMNS = {
    "small": (7, pa.int8(), 7),
    "huge": (2**64 - 1, pa.uint64(), 2**64 - 1),
    "ratio": (0.1, pa.float32(), 0.1),
    "endless": (float("inf"), pa.float64(), None),
    "price": (Decimal("1.50"), pa.decimal128(6, 2), "1.50"),
    "rates": ([Decimal(0), Decimal("1e-9")], pa.list_(pa.decimal128(20, 10)), ["0.0000000000", "0.0000000010"]),
    "until": (2**63 - 1, pa.timestamp("us"), "infinity"),
    "since": ([1 - 2**63, 0], pa.list_(pa.timestamp("us", "UTC")), ["-infinity", "1970-01-01 00:00:00.000000Z"]),
    "last_day": (2**31 - 1, pa.date32(), "infinity"),
    # The Gregorian calendar repeats every 400 years, which have 146,097 days.
    "far_day": (200 * 146_097, pa.date32(), "81970-01-01"),
    "far": (200 * 146_097 * 86_400_000, pa.timestamp("ms", "Europe/Paris"), "81970-01-01 00:00:00.000Z"),
    "far_back": (
        [("k", {"at": -200 * 146_097 * 86_400_000})],
        pa.map_(pa.string(), pa.struct({"at": pa.timestamp("ms")})),
        {"k": {"at": "-78030-01-01 00:00:00.000"}},
    ),
    "day": (date(2024, 2, 29), pa.date32(), "2024-02-29"),
    "clock": (time(12, 30), pa.time64("us"), "12:30:00.000000"),
    "seen": (1, pa.timestamp("ns", "UTC"), "1970-01-01 00:00:00.000000001Z"),
    "took": (timedelta(seconds=2), pa.duration("ms"), 2000),
    "raw": (b"\xff\0", pa.binary(), "data:;base64,/wA="),
    "pairs": ([("k", 1)], pa.map_(pa.string(), pa.int32()), {"k": 1}),
    "nested": ({"at": [MOMENT]}, pa.struct({"at": pa.list_(pa.timestamp("ms"))}), {"at": ["2024-02-29 12:30:00.000"]}),
    "row": (5, pa.int16(), 5),
}


def typed_table(rows):
    columns = {name: pa.array([value, None] * rows, kind)[:rows] for name, (value, kind, _) in COLUMNS.items()}
    return pa.table({"Body": [f"text {n}" if n != 2 else None for n in range(rows)], **columns})


@pytest.mark.usefixtures("small_windows")
def test_columns_keep_their_types_and_values_from_parquet_to_parquet(job_fixture):
    pq.write_table(source := typed_table(8), path := job_fixture.folder / "in.parquet", row_group_size=5)
    job = job_fixture.run(path, reading={"text_column": "body"})
    written = pq.read_table(job_fixture.export(job, "out.parquet"))
    assert written["error_code"].to_pylist() == [None, None, "empty_input", *[None] * 5]
    for name in COLUMNS:
        assert written["input_row" if name == "row" else name].equals(source[name]), name


def test_a_typed_column_that_steps_aside_takes_no_other_column_s_place(job_fixture):
    pq.write_table(
        pa.table({"text": ["a"], "row": [5], "input_row": ["mine"]}), path := job_fixture.folder / "in.parquet"
    )
    (result,) = pq.read_table(job_fixture.export(job_fixture.run(path), "out.parquet")).to_pylist()
    assert (result["row"], result["input_row"], result["input_input_row"]) == (0, "mine", 5)


def test_typed_columns_are_legible_in_json(job_fixture):
    pq.write_table(typed_table(1), path := job_fixture.folder / "in.parquet")
    assert job_fixture.rows("copy", path.read_bytes(), text_column="Body") == [
        {"text": "text 0"} | {name: spelt for name, (_, _, spelt) in COLUMNS.items()}
    ]


@pytest.mark.usefixtures("small_windows")
def test_a_file_from_polars_is_read_with_its_categories(job_fixture):
    frame = pl.DataFrame({"id": range(5), "text": list("abcde"), "tag": pl.Series(list("xyxyz"), dtype=pl.Categorical)})
    frame.write_parquet(path := job_fixture.folder / "in.parquet", row_group_size=2)
    results = job_fixture.results(job_fixture.run(job_fixture.save("in.parquet.gz", packed(path.read_bytes(), "gzip"))))
    assert [(row["custom_id"], row["tag"]) for row in results] == list(zip("01234", "xyxyz", strict=True))


def test_a_folder_is_one_table_in_the_order_of_its_names(job_fixture):
    parts = {
        "year=2024/part-10.parquet": {"text": ["c"], "code": ["007"], "late": [1.5]},
        "year=2024/part-2.parquet": {"text": ["b"], "code": [8]},
        "year=2023/part-7.parquet": {"text": ["a"], "code": [9]},
        "_temporary/part-0.parquet": {"text": ["unfinished"]},
    }
    for name, columns in parts.items():
        (path := job_fixture.folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path)
    job_fixture.save("data/_SUCCESS", "")
    results = job_fixture.results(job_fixture.run(job_fixture.folder / "data"))
    expected = [("9", None, 2023), ("8", None, 2024), ("007", 1.5, 2024)]
    assert [(row["code"], row["late"], row["year"]) for row in results] == expected
    assert job_fixture.submit(job_fixture.folder / "data", reading={"limit": 2}).total == 2

    job_fixture.save("data/part-3.parquet", "PAR1 cut off")
    with pytest.raises(UsageError, match=r"part-3\.parquet: it is damaged, or is not Parquet"):
        job_fixture.submit(job_fixture.folder / "data")


def test_a_damaged_file_and_an_empty_folder_are_refused(job_fixture):
    pq.write_table(typed_table(4), path := job_fixture.folder / "in.parquet")
    with pytest.raises(UsageError, match="damaged, or is not Parquet"):
        job_fixture.rows("cut.parquet", path.read_bytes()[:-30])
    (job_fixture.folder / "empty").mkdir()
    with pytest.raises(UsageError, match="folder with no file to read"):
        job_fixture.submit(job_fixture.folder / "empty")


def test_parts_whose_structs_differ_may_hold_a_list_of_nulls(job_fixture):
    (folder := job_fixture.folder / "data").mkdir()
    details = [{"size": 1, "tags": [None, None, None]}, {"size": 1.5, "tags": [None]}]
    for number, detail in enumerate(details):
        pq.write_table(pa.table({"text": ["a"], "detail": [detail]}), folder / f"part-{number}.parquet")
    assert [row["detail"] for row in job_fixture.results(job_fixture.run(folder))] == details
