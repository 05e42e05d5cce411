"""How a gold is read and an answer matched, and the statistics, against hand-worked cases and scipy."""

import re

import pytest
from scipy.stats import binomtest

from ovbatch_core.domain.results import Generation, Likelihood, Result
from ovbatch_core.domain.rows import GOLD
from ovbatch_core.errors import UsageError
from ovbatch_core.protocol import shapes
from ovbatch_core.protocol.arguments import parse_arguments
from ovbatch_core.protocol.grading import matching
from ovbatch_core.protocol.grading.metrics import macro_f1, wilson_interval

FRUIT = ["apple", "Pear", "plum"]
NUMBERED = {"text": FRUIT, "label": ["1", "2", "3"]}


def grader_for(fields, **arguments):
    return shapes.grader_of("plain", fields, parse_arguments({"gold_column": "key"} | arguments)[0])


def right_answer(fields, count, **arguments):
    """The index that would be graded as correct, and the warning."""
    grader = grader_for(fields, **arguments)
    results = [
        Result(row=0, likelihoods=tuple(Likelihood(-1 - (index != best), False, 1) for index in range(count)))
        for best in range(count)
    ]
    verdicts = [grader.columns(fields, result)["correct"] for result in results]
    return None if verdicts == [None] * count else verdicts.index(True), grader.warning(fields) or ""


@pytest.mark.parametrize(
    ("choices", "gold", "form", "index", "warning"),
    [
        *((FRUIT, gold, None, 1, "^$") for gold in (1, 1.0, "1", "B", "b", "(B)", "Pear", " pear ")),
        *((FRUIT, gold, None, None, "^$") for gold in (None, "", " ")),
        *((FRUIT, gold, None, None, "names no choice") for gold in ("D", "fig", -1, 1.5, True, [1], {"a": 1})),
        (FRUIT, 3, None, None, "--gold-as index-from-1"),
        (FRUIT, 3, "index-from-1", 2, "^$"),
        (FRUIT, "Pear", "letter", None, "names no choice by its letter"),
        *((NUMBERED, gold, None, 0, "^$") for gold in ("1", 1, "A", "apple")),
        (NUMBERED, 0, None, None, "names no choice"),
        (NUMBERED, 0, "index", 0, "^$"),
        ({"text": FRUIT, "label": ["C", "A", "B"]}, "A", None, 1, "^$"),
        ([{"text": text, "label": label} for text, label in zip(FRUIT, "XYZ", strict=True)], "Z", None, 2, "^$"),
        ({"A": "apple", "B": "plum", "C": "fig", "D": None}, "C", None, 2, "^$"),
        (["1", "2", "3"], 1, None, 1, "one choice's index and another's text.* counts as the index"),
        (["1", "2", "3"], "1", None, 0, "one choice's text and another's index.* counts as the text"),
        (["1", "2", "3"], 1, "text", 0, "^$"),
        (["0", "1", "2"], 1, None, 1, "^$"),
        ([54, 56, 63], 56, None, 1, "^$"),
        (["C", "A", "B"], "A", None, 1, "one choice's text and another's letter"),
        (["C", "A", "B"], "A", "letter", 0, "^$"),
        (["us", "US", "them"], "US", None, 1, "^$"),
        (["us", "US", "them"], "Us", None, None, "names no choice"),
    ],
)
def test_the_gold_of_choices(choices, gold, form, index, warning):
    fields = {"context": "a", "choices": choices, GOLD: gold}
    found, said = right_answer(fields, 3, choices_column="choices", gold_as=form)
    assert found == index
    assert re.search(warning, said)


@pytest.mark.parametrize(
    ("labels", "gold", "index", "warning"),
    [
        *((FRUIT, gold, 1, "^$") for gold in ("Pear", "PEAR", 1, "1")),
        *((FRUIT, gold, None, "names no label") for gold in ("B", 3, True)),
        *((None, gold, 0, "^$") for gold in (True, "True", "YES", 1, 1.0)),
        *((None, gold, 1, "^$") for gold in (False, "no", 0)),
        (["no", "yes"], 1, 1, "^$"),
        (["yes", "no"], 1, 0, "one label's boolean and another's index"),
        ([1, 2, 3], 2.0, 1, "^$"),
        ([1, 2, 3], 0, None, "names no label"),
    ],
)
def test_the_gold_of_labels(labels, gold, index, warning):
    found, said = right_answer({"text": "a", GOLD: gold}, len(labels or "yn"), question="Which?", labels=labels)
    assert found == index
    assert re.search(warning, said)


@pytest.mark.parametrize(
    ("context", "choice", "joined"),
    [
        ("A:", "b", "A: b"),
        ("A:", " b", "A: b"),
        ("A: ", "b", "A: b"),
        ("A: ", " b", "A: b"),
        ("A:\n", " b", "A:\nb"),
        ("A:", "\nb", "A:\nb"),
        ("", "b", "b"),
    ],
)
def test_the_space_before_a_choice(context, choice, joined):
    fields = {"context": context, "choices": [choice]}
    for arguments, expected in (({"choices_column": "choices"}, joined), ({}, context + choice)):
        request = shapes.parse_request("plain", fields, parse_arguments(arguments)[0])
        assert request.context + request.continuations[0] == expected


@pytest.mark.parametrize("choices", [["a", "bb"], [" a", " bb"]])
def test_the_joining_space_is_no_part_of_a_length(choices):
    """Per character the scores are -2 and -1.75. With the space they would be -1 and -1.17."""
    fields = {"context": "a", "choices": choices, GOLD: 1}
    result = Result(row=0, likelihoods=(Likelihood(-2, False, 1), Likelihood(-3.5, False, 1)))
    counts = grader_for(fields, choices_column="choices").grade(fields, result).counts
    assert (counts.correct, counts.correct_normalized) == (0, 1)


def grade(how, answer, gold):
    fields = {"prompt": "a", GOLD: gold}
    return grader_for(fields, match=how).grade(fields, Result(row=0, generations=(Generation(answer, "stop"),)))


@pytest.mark.parametrize(
    ("how", "answer", "gold", "extracted", "correct"),
    [
        ("exact", " Paris\n", "Paris", "Paris", True),
        ("exact", "paris", "Paris", "paris", False),
        ("exact", "18", 18.0, "18", True),
        ("exact", "True", True, "True", True),
        ("exact", "NYC", ["New York", "NYC"], "NYC", True),
        ("exact", "", None, "", None),
        ("exact", '"yes"', "yes", "yes", True),
        ("exact", '{"city": "Rome"}', "Rome", "Rome", True),
        ("exact", '{"why": "so", "key": "Rome", "answer": 1}', "Rome", "Rome", True),
        ("exact", '{"b": 2, "a": 1}', {"a": 1, "b": 2}, '{"b": 2, "a": 1}', True),
        ("exact", '{"a": 2}', '{"a": 1}', "2", False),
        ("exact", "[1, 2]", "[1, 2]", "[1, 2]", True),
        ("exact", "1", "[1, 2]", "1", False),
        ("exact", "NYC", '["New York", "NYC"]', "NYC", True),
        ("contains", "It is PARIS.", "Paris", "PARIS", True),
        ("contains", "I know", "no", None, False),
        *(("contains", answer, 4, None, False) for answer in ("42", "4.5", "0.4")),
        ("contains", "It is 4.", 4, "4", True),
        ("contains", "首都は東京です", "東京", "東京", True),
        ("contains", "a+b", "a+b", "a+b", True),
        ("contains", "anything", "", None, None),
        ("number", "So 2 + 1232 = 1234.", "2 and 3 make\n#### 1,234", "1234", True),
        ("number", "It costs $1,234.50", 1234.5, "1234.50", True),
        ("number", "a loss of -$5", "-5", "-5", True),
        ("number", "x = −.5", -0.5, "-.5", True),
        ("number", "5", -5, "5", False),
        ("number", "pages 3-4", 4, "4", True),
        ("number", "1,2,3", 3, "3", True),
        ("number", "0.00001", 1e-05, "0.00001", True),
        ("number", "9007199254740993", 9007199254740992, "9007199254740993", False),
        ("number", '{"answer": 7, "steps": 3}', 7, "7", True),
        ("number", "no idea", 7, None, False),
        ("number", "7", "seven", "7", None),
        (r"regex:is \(?([A-D])", "It is (B), not is C", "B", "B", True),
        (r"regex:(yes)|(no)", "well, no", "yes", "no", False),
        (r"regex:\d+", "at 12", 12, "12", True),
        (r"regex:\d+", "never", 12, None, False),
    ],
)
def test_a_match(how, answer, gold, extracted, correct):
    assert grade(how, answer, gold).columns == {"extracted": extracted, "correct": correct}


def test_a_pattern_that_backtracks_leaves_its_row_ungraded(monkeypatch):
    monkeypatch.setattr(matching, "PATTERN_SECONDS", 0.02)
    counts = grade("regex:^(a|aa)+$", "a" * 200 + "b", "a").counts
    assert (counts.graded, counts.ungraded) == (0, {"pattern_timeout": 1})


TWO = [{"name": "topic", "instructions": "a"}, {"name": "mood", "instructions": "b"}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"match": "close"}, "exact, contains, number or regex:PATTERN"),
        ({"match": "regex:("}, "no valid regular expression"),
        ({"match": "regex:(a{9999}){9999}"}, "counted repeats"),
        ({"match": "exact", "gold_column": None}, "--match needs a --gold-column"),
        ({"questions": TWO}, 'QUESTION=COLUMN, with one of "topic", "mood"'),
        ({"questions": [{"name": "Correct", "instructions": "a"}]}, "no question can have that name"),
    ],
)
def test_options_that_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        parse_arguments({"gold_column": "key"} | arguments)


@pytest.mark.parametrize(("gold", "column"), [("mood", "mood"), ("mood=human", "human")])
def test_the_gold_answers_one_question(gold, column):
    options, reading = parse_arguments({"questions": TWO, "gold_column": gold})
    assert (options.gold_question, reading.gold_column) == (1, column)


@pytest.mark.parametrize(("hits", "rows"), [(0, 1), (1, 1), (0, 20), (7, 20), (20, 20), (8_123, 10_000)])
def test_the_interval_is_wilsons(hits, rows):
    assert wilson_interval(hits, rows) == pytest.approx(binomtest(hits, rows).proportion_ci(method="wilson"), abs=1e-12)


def test_macro_f1():
    """a has precision 3/4 and recall 3/5, b has 2/3 and 2/3, and c is never right."""
    assert macro_f1({"a": {"a": 3, "b": 1, "c": 1}, "b": {"a": 1, "b": 2}}) == pytest.approx((2 / 3 + 2 / 3 + 0) / 3)
