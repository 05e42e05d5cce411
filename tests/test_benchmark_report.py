"""The comparison counts other answers, and compares times across heats, as its method says."""

from benchmarks.answers import by_row, differing
from benchmarks.report import Measurement, Report


def test_only_a_changed_decision_counts():
    rows = [{"choices": "ab"}, {"choices": "abc"}]
    expected, found = (by_row(rows, "score", each) for each in ([-1, -2, -3, -2, -4], [-1.5, -1.6, -2, -2.1, -4]))
    assert differing("score", expected, found) == 1
    assert differing("rerank", [[3, 2, 1], [3, 2, 1]], [[9, 5, 4], [3, 1, 2]]) == 1
    assert differing("rerank", [[2, 2 + 1e-7, 1]], [[2 + 1e-7, 2, 1]]) == 0
    assert differing("extract", ['{"a":1}', '{"a":1}'], ['{"a": 1}', '{"a":']) == 1
    vectors = [[1, 0], [0.8, 0.6], [0, 1]]
    assert differing("embed", vectors, [[1, 0], [0.6, 0.8], [0, 1]]) == 1


def test_a_peer_in_a_slow_heat_is_not_taken_for_slow():
    def timed(entrant, precision, seconds, reference, differing=0, fault=None):
        names = {"workload": "ARC", "entrant": entrant, "precision": precision, "is_ours": entrant == "ovbatch"}
        times = {"timed_seconds": seconds, "reference_seconds": reference, "start_up_seconds": 1, "scale": 1}
        rest = {"version": "", "size": None, "rows": 9, "peak_bytes": 1, "useful_flops": None}
        return Measurement(**names, **times, **rest, compared=9, differing=differing, fault=fault)

    first = [timed("ovbatch", "exact", 10, 10), timed("ovbatch", "auto", 5, 10), timed("vLLM", "exact", 20, 10)]
    second = [timed("ovbatch", "exact", 30, 30), timed("llama.cpp", "int8", 45, 30, differing=2)]
    report = Report(peak_flops=1, measurements=[*first, *second, timed("hf", "exact", 3, 30, fault="off")])
    row = "| ARC | 2.00× (0 of 9) | llama.cpp, int8 (2 of 9) | 1.50× (0 of 9) | 3.00× (0 of 9) |  |"
    assert list(report.summary())[-1] == row
