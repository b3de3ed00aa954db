"""response_format: whatever the mask lets through must validate under the jsonschema package."""

import json
import random
import re

import pytest
from jsonschema import Draft7Validator, Draft202012Validator
from support.replies import Replies, formatted, load, tool
from support.schemas import (
    CASES,
    array,
    integer,
    number,
    random_pattern,
    random_schema,
    strict,
    text,
)

BAD_USAGE, NO_FIT = 2, 3
FORMATS = Draft202012Validator.FORMAT_CHECKER
MISTRAL = "[TOOL_CALLS][ARGS]"
DEFINITIONS = {"letter": text(enum=["a"]), "maybe": integer(nullable=True)}


def validate(schema, content):
    # zod's own meaning of a format is in the pattern beside it.
    checker = None if isinstance(schema, dict) and "pattern" in schema else FORMATS
    Draft202012Validator(schema, format_checker=checker).validate(load(content))


def count_finished_walks(replies, schema, seeds, steps=400):
    finished = 0
    for seed in seeds:
        answer = replies.walk(formatted(schema), seed, steps=steps)
        assert answer.outcome in ("ended", "length"), (schema, answer)
        if answer.outcome == "ended":
            validate(schema, answer.content)
            finished += 1
    return finished


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES)
def test_a_schema_takes_its_instances_and_nothing_else(replies, schema, valid, invalid):
    for seed, instance in enumerate(valid):
        for style in ({"ensure_ascii": False}, {"indent": 4}, {"separators": ",:"}):
            written = json.dumps(instance, **style)
            validate(schema, written)
            answer = replies.say(formatted(schema), written, seed=seed)
            assert (answer.error, answer.outcome, answer.content) == ("", "ended", written)
    for written in invalid:
        assert replies.say(formatted(schema), written).outcome == "refused", written
    assert count_finished_walks(replies, schema, range(12), steps=1000) > 0


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "falcon"])
def test_walks_through_a_real_vocabulary_validate(shared_data, name):
    with Replies(shared_data / "vocab" / f"ggml-vocab-{name}.gguf") as real:
        finished = sum(count_finished_walks(real, case[0], range(2), steps=150) for case in CASES)
    assert finished >= 70


def test_walks_under_random_schemas_validate(replies):
    finished = 0
    for seed in range(500):
        schema = random_schema(random.Random(seed))
        refusal = replies.ask(formatted(schema)).error
        assert not refusal or re.search('no value meets|"oneOf"', refusal), schema
        finished += 0 if refusal else count_finished_walks(replies, schema, range(3))
    assert finished > 900


def test_patterns_match_what_python_matches(replies):
    rng = random.Random(0)
    for _ in range(150):
        pattern = rng.choice(["", "^"]) + random_pattern(rng) + rng.choice(["", "$"])
        for _ in range(10):
            string = "".join(rng.choices('aabbc1 "\\', k=rng.randrange(6)))
            answer = replies.say(formatted(text(pattern=pattern)), json.dumps(string))
            assert (answer.outcome == "ended") == bool(re.search(pattern, string)), (
                pattern,
                string,
            )


def test_older_drafts_tuples_are_enforced(replies):
    schema = array([text(maxLength=2), integer()], additionalItems={"const": 0}, minItems=3)
    for seed in range(10):
        Draft7Validator(schema).validate(load(replies.walk(formatted(schema), seed).content))


def test_json_object_takes_only_objects(replies):
    body = {"response_format": {"type": "json_object"}}
    assert replies.say(body, '{"a": [1]}').outcome == "ended"
    assert replies.say(body, "[1]").outcome == "refused"


@pytest.mark.parametrize("broken", [b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe4\xb8"])
def test_strings_are_utf8(replies, broken):
    assert replies.say(formatted(text()), b'"' + broken + b'"').outcome == "refused"


@pytest.mark.parametrize(
    "written", ["[  1]", "[\n\n1]", "[\n     1]", " " * 13 + "1", "[]" + "\n" * 13]
)
def test_white_space_is_bounded(replies, written):
    assert replies.say(formatted(True), written).outcome == "refused"


@pytest.mark.parametrize("written", [json.dumps({"a": [1]}, indent=i) for i in (None, 2, 4, "\t")])
def test_usual_layouts_are_kept(replies, written):
    assert replies.say(formatted(True), written).message() == ("", written, [])


def test_properties_come_in_the_schemas_order(replies):
    body = formatted(strict(why=text(), answer=integer()))
    assert replies.say(body, '{"answer":1,"why":""}').outcome == "refused"


def takes(replies, schema, instance, **more):
    """As a document, and as the argument of a call."""
    body = {"tools": [tool("f", strict(a=schema) | {"$defs": DEFINITIONS}, **more)]}
    call = replies.say(body, f"[TOOL_CALLS]f[ARGS]{json.dumps({'a': instance})}", MISTRAL)
    document = replies.say(formatted(schema | {"$defs": DEFINITIONS}, **more), json.dumps(instance))
    assert not call.error and not document.error
    return document.outcome == "ended", call.outcome == "ended"


@pytest.mark.parametrize("is_strict", [False, True])
def test_an_empty_list_of_properties_leaves_an_object_open(replies, is_strict):
    schema = {"type": "object", "properties": {}}
    assert takes(replies, schema, {"colour": {"r": 1}}, strict=is_strict) == (True, True)
    assert takes(replies, strict(), {"colour": 1}, strict=is_strict) == (False, False)


def test_a_call_takes_a_few_unlisted_properties_and_a_document_none(replies):
    schema = {"properties": {"x": integer(), "y": integer()}, "required": ["x"]}
    assert takes(replies, schema, {"x": 1, "more": [], "y": 2, "z": 3}) == (False, True)
    assert takes(replies, schema, {"x": 1, "a": 1, "b": 2, "y": 2}) == (False, True)
    many = {"x": 1, "a": 1, "b": 2, "c": 3}
    assert takes(replies, schema, many) == (False, False)
    assert takes(replies, schema | {"additionalProperties": True}, many) == (True, True)
    assert takes(replies, schema, {"more": [], "x": 1}) == (False, False)
    assert takes(replies, schema, {"x": 1, "more": []}, strict=True) == (False, False)
    assert takes(replies, schema, {"x": 1, "y": "2"}) == (False, False)


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"properties": {key: integer()}, "required": [key]} for key in "xy"]},
        {"properties": {"x": integer()}, "unevaluatedProperties": False},
        {"properties": {"x": integer()}, "propertyNames": {"pattern": "x"}},
    ],
)
def test_an_unlisted_argument_cannot_break_what_is_not_enforced(replies, schema):
    body = {"tools": [tool("f", schema)]}
    assert replies.say(body, '[TOOL_CALLS]f[ARGS]{"x":1}', MISTRAL).outcome == "ended"
    assert replies.say(body, '[TOOL_CALLS]f[ARGS]{"x":1,"y":2}', MISTRAL).outcome == "refused"


def test_a_tool_without_parameters_takes_none(replies):
    body = {"tools": [tool("f", None)]}
    assert replies.say(body, "[TOOL_CALLS]f[ARGS]{}", MISTRAL).outcome == "ended"
    assert replies.say(body, '[TOOL_CALLS]f[ARGS]{"a":1}', MISTRAL).outcome == "refused"


@pytest.mark.parametrize(
    "schema",
    [
        text(minLength=1),
        text(enum=["a", "b"]),
        {"const": "a"},
        {"$ref": "#/$defs/letter"},
        {"allOf": [{"$ref": "#/$defs/letter"}]},
        {"anyOf": [text(), array(text())]},
        {"oneOf": [text(), array(text())]},
    ],
)
@pytest.mark.parametrize("is_strict", [False, True])
def test_nullable_adds_null_and_nothing_else(replies, schema, is_strict):
    for instance, is_taken in [(None, True), ("a", True), (1, False)]:
        taken = takes(replies, schema | {"nullable": True}, instance, strict=is_strict)
        assert taken == (is_taken, is_taken)
    assert takes(replies, schema | {"nullable": False}, None, strict=is_strict) == (False, False)


def test_nullable_counts_in_definitions_and_choices(replies):
    assert takes(replies, array({"$ref": "#/$defs/maybe"}), [None, 1]) == (True, True)
    both = {"oneOf": [text(nullable=True), integer(nullable=True)]}
    assert takes(replies, both, None, strict=True) == (True, True)
    narrowed = {"allOf": [{"$ref": "#/$defs/maybe"}, integer()]}
    assert takes(replies, narrowed, None) == (False, False)


def test_a_string_may_hold_a_marker_but_no_other_special_token(replies):
    assert replies.say(formatted(text()), '"</think>"', "</think>").content == '"</think>"'
    assert replies.say(formatted(text()), '"<|unrelated|>"', "</think>").outcome == "refused"
    assert replies.say(formatted(text()), '"<|unrelated|>"', "</think>", 0).outcome == "ended"


def doubling(levels):
    choices = {"anyOf": [{"minimum": 1}, {"minimum": 2}]}
    return {"allOf": [choices] * levels}


REFUSALS = [
    (array(integer(), uniqueItems=True), "uniqueItems"),
    (array(integer(), contains={"const": 1}), "contains"),
    (strict(a={"not": text()}), '"not"'),
    ({"if": text(), "then": {"maxLength": 1}}, '"if"'),
    ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
    ({"unevaluatedProperties": False}, "unevaluatedProperties"),
    ({"type": "object", "minProperties": 2}, "minProperties"),
    (strict(a=text()) | {"patternProperties": {"a": integer()}}, "patternProperties"),
    (strict(a=text()) | {"propertyNames": {"minLength": 2}}, "propertyNames"),
    (number(multipleOf=0.01), "multipleOf"),
    ({"oneOf": [integer(), number()]}, "oneOf"),
    (text(format="regex"), "format"),
    *[(text(pattern=p), "pattern") for p in ("(a)\\1", "\\bx", "a(?=b)", "(", "[", "a**", "\\")],
    (text(pattern="(a{999}){999}"), "repeats too much"),
    (text(pattern="[ab]*a[ab]{30}$"), "too intricate"),
    ({"$ref": "https://example.org/schema"}, "$ref"),
    ({"$ref": "#/$defs/absent"}, "#/$defs/absent"),
    ({"$ref": "#"}, "leads back to itself"),
    ({"type": "text"}, '"type"'),
    (integer(minimum="1"), '"minimum"'),
    (strict(a=3), "must be an object"),
    (doubling(26), "too large"),
    ({"anyOf": [strict(a={"const": i}) for i in range(65)]}, "the limit is 64"),
    *[
        (schema, "no value meets")
        for schema in (
            False,
            {"enum": []},
            integer(minimum=1, maximum=6, multipleOf=7),
            number(exclusiveMinimum=1, maximum=1),
            text(pattern="^(aa)+$", minLength=3, maxLength=3),
            array(False, minItems=1),
            strict(next={"$ref": "#"}),
            strict() | {"required": ["a"]},
        )
    ],
]


@pytest.mark.parametrize(("schema", "cause"), REFUSALS)
def test_what_cannot_be_enforced_is_refused_unless_a_tool_is_loose(replies, schema, cause):
    answer = replies.ask(formatted(schema))
    assert answer.status == BAD_USAGE and cause in answer.error
    loose = {"tools": [tool("f", {"properties": {"a": schema}})]}
    assert replies.ask(loose, "[TOOL_CALLS]").status == 0


@pytest.mark.parametrize(
    "given", ["json", {}, {"type": "yaml"}, {"type": "json_schema", "json_schema": {"name": "a"}}]
)
def test_a_wrong_response_format_is_refused(replies, given):
    assert "response_format" in replies.ask({"response_format": given}).error


def test_a_reply_is_small_and_survives_any_limit(replies):
    assert replies.ask({}).kept < 4096
    body = formatted(CASES[-2][0]) | {"tools": [tool("f", CASES[-1][0])]}
    roomy = replies.ask(body, "[TOOL_CALLS]")
    assert roomy.status == 0 and roomy.kept < 128 * 1024  # 32 KiB are for what doubts hold back
    limits = range(0, max(roomy.kept, roomy.figures["scratch"]), 499)
    assert {replies.ask(body, "[TOOL_CALLS]", memory=limit).status for limit in limits} == {NO_FIT}


def test_a_listed_string_escapes_only_what_json_writers_escape(replies):
    body = formatted(strict(key=text(enum=['a"\xe9\n']), free=text()))
    assert replies.say(body, r'{"key": "a\"\u00e9\u000a", "free": "\u0061"}').outcome == "ended"
    assert replies.say(body, '{"k\\', end=False).outcome == "refused"
    assert replies.say(body, '{"key": "\\', end=False).outcome == "refused"
