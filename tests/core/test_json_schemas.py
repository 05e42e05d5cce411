import json
import socket

import pytest

from ovbatch_core.errors import ErrorCode, RowError
from ovbatch_core.json_schemas import check_answer, grammar_of

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "https://json-schema.org/draft-07/schema"}
ABOVE_0 = {"type": "number", "minimum": 0, "exclusiveMinimum": True}


def error_of(definition, answer):
    with pytest.raises(RowError) as raised:
        check_answer(json.dumps(definition), json.dumps(answer))
    return raised.value


@pytest.mark.parametrize(
    ("definition", "good", "bad", "warning"),
    [
        (DRAFT_4 | ABOVE_0, 1, 0, None),
        (DRAFT_4 | {"format": "date"}, "2032-02-29", "2031-02-29", None),
        (ABOVE_0, 1, 0, None),
        (DRAFT_7 | {"properties": {"a": {"$id": "#/properties/a", "type": "null"}}}, {"a": None}, {"a": 1}, None),
        (DRAFT_7 | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}, '"dependencies"'),
        ({"items": [{"type": "integer"}], "additionalItems": False}, [1], [1, 2], None),
        ({"properties": {"a": {"required": True, "examples": "a"}}}, {"a": 1}, {}, None),
        ({"properties": {"title": {"const": {"title": 1}}}}, {"title": {"title": 1}}, {"title": {}}, None),
        ({"type": "array", "items": {"$ref": "#"}}, [[]], [[1]], None),
        ({"$defs": {"Größe[a b]": {"type": "null"}}, "$ref": "#/$defs/Größe[a b]"}, None, 1, None),
        ({"$defs": {"a b": {"type": "null"}}, "$ref": "#/$defs/a%20b"}, None, 1, None),
        ({"pattern": r"^[\w-.]+$"}, "a-b.c", "a b", None),
        ({"pattern": "^(?=.*1).+$"}, "a1", "a", '"pattern"'),
        ({"type": "integer", "minimum": -(2**63)}, 1, -(2**64), '"minimum"'),
        ({"multipleOf": 86400, "minimum": 0}, 86400, 1, '"multipleOf"'),
        ({"multipleOf": 5, "minimum": 2 * 10**15}, 2 * 10**15, 2 * 10**15 + 1, '"multipleOf"'),
        ({"multipleOf": 0.01}, 0.07, 0.071, None),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, 1, 2, '"oneOf"'),
        ({"items": {"uniqueItems": True}, "uniqueItems": True}, [[1, 2]], [[1, 1]], '"uniqueItems"'),
        ({"type": "string", "format": "json-pointer"}, "/a", "a", 'cannot enforce the format "json-pointer"'),
        ({"type": "string", "format": "colour"}, "a", 1, '"colour" is unknown'),
    ],
)
def test_schemas_of_every_dialect_are_enforced_or_draw_a_warning(definition, good, bad, warning):
    warnings = grammar_of(json.dumps(definition)).warnings
    assert [warning in each for each in warnings] == ([True] if warning else [])
    check_answer(json.dumps(definition), json.dumps(good))
    assert error_of(definition, bad).code is ErrorCode.SCHEMA_VIOLATION


def test_a_violation_names_the_place_and_the_rule():
    error = error_of({"properties": {"tags": {"items": {"maxLength": 1}}}}, {"tags": ["a", "bc"]})
    assert error.message.startswith('the answer breaks "maxLength" at $.tags[1]: ')


def test_a_reference_reaches_neither_the_network_nor_the_disk(tmp_path):
    (file := tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for definition in ({"$ref": url}, {"$ref": file.as_uri()}, {"$id": file.as_uri() + "x", "$ref": file.name}):
            with pytest.raises(RowError, match="cannot be used"):
                grammar_of(json.dumps(definition))
            assert error_of(definition, 1).code is ErrorCode.INVALID_SCHEMA
        assert not grammar_of(json.dumps({"$schema": url})).warnings
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def chain(link, length):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


def test_a_schema_that_takes_for_ever_or_overflows_the_stack_costs_only_itself():
    assert "takes more than" in error_of(chain(lambda inner: {"allOf": [inner, inner]}, 60), None).message
    with pytest.raises(RowError, match="cannot be used"):
        grammar_of(json.dumps(chain(lambda inner: {"type": "array", "items": inner}, 9000)))
    assert error_of({"pattern": r"^(a|a)*\1(?=b)$"}, "a" * 60).code is ErrorCode.SCHEMA_VIOLATION
    check_answer("{}", "1")
