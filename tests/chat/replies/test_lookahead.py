"""Lookahead for drafts. The probe itself checks that looking over tokens equals reading them."""

import json

import pytest
from chat.replies.test_reply_styles import GEMMA, HERMES, SIMPLE, STYLES, TOOLS, WRITTEN, XML
from support.program import snug
from support.replies import Replies, formatted, tool
from support.schemas import CASES, array, integer, strict, text

ORDER = strict(
    customer_name=text(),
    status=text(enum=["awaiting payment", "shipped"]),
    items=array(strict(product=text(), quantity=integer())),
)
INSTANCE = {
    "customer_name": "Ann",
    "status": "awaiting payment",
    "items": [{"product": "tea", "quantity": 2}, {"product": "jam", "quantity": 1}],
}


def forced_after(replies, body, start, template=""):
    """The text that is guessed after `start`. The end token shows as $."""
    tokens = replies.cut(start, seed=0)
    answer = replies.ask(body, template, tokens=[*tokens, 0], unmasked=True, lookahead=0)
    guesses = answer.figures["forced"][len(tokens)]
    return b"".join(b"$" if i == replies.end else replies.tokens[i] for i in guesses).decode()


@pytest.mark.parametrize("schema", [case[0] for case in CASES])
def test_looking_ahead_under_a_schema_equals_reading(replies, schema):
    for seed in range(3):
        answer = replies.walk(formatted(schema), seed, steps=100, lookahead=64)
        assert len(answer.figures["forced"]) > 0


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_looking_ahead_through_calls_equals_reading(replies, plain_replies, style, choice):
    for driver in (replies, plain_replies):
        for seed in range(4):
            body = {"tools": TOOLS, "tool_choice": choice}
            assert (
                len(driver.walk(body, seed, style, steps=200, lookahead=64).figures["forced"]) > 0
            )


@pytest.mark.parametrize(("style", "written"), WRITTEN)
def test_looking_ahead_through_ambiguous_markers_equals_reading(replies, style, written):
    for seed in (None, 0, 1):
        mentioned = f"As in `{written[:20]}` or </think> so.\n{written}"
        assert replies.say(SIMPLE, written, style, seed, lookahead=64).outcome == "ended"
        assert len(replies.say(SIMPLE, mentioned, style, seed, lookahead=64).figures["forced"]) > 0


@pytest.mark.parametrize(
    ("start", "forced"),
    [
        ('{"c', 'ustomer_name": "'),
        ('{"customer_name": "A', ""),
        ('{"customer_name": "A"', ', "status": "'),
        ('{"customer_name":"A","status":"a', 'waiting payment","items":['),
        ('{\n\t"customer_name": "A",', '\n\t"status": "'),
        (
            '{\n  "customer_name": "A",\n  "status": "shipped",\n  "items": [\n    {',
            '\n      "product": "',
        ),
        ('{\n  "customer_name": "A",\n  "status": "shipped",\n  "items": []', "\n}$"),
    ],
)
def test_forced_text_follows_the_style_so_far(replies, start, forced):
    assert forced_after(replies, formatted(ORDER), start) == forced


@pytest.mark.parametrize(
    ("style", "start", "forced"),
    [
        (HERMES, "<tool_call>", '\n{"name": "get_weather", "arguments": {"city": "'),
        (
            HERMES,
            '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"',
            "}}\n</tool_call>",
        ),
        (XML, "<tool_call>", "\n<function=get_weather>\n<parameter=city>\n"),
        (
            XML,
            "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</",
            "parameter>\n</function>\n</tool_call>",
        ),
        (GEMMA, "<|tool_call>call:", "get_weather{city:"),
        (HERMES, "It is sunny", ""),
    ],
)
def test_a_call_is_guessed_as_templates_write_it(replies, style, start, forced):
    parameters = {"type": "object", "properties": {"city": text()}, "required": ["city"]}
    body = {"tools": [tool("get_weather", parameters)]}
    assert forced_after(replies, body, start, style) == forced


def test_nothing_is_forced_without_constraints(replies):
    assert forced_after(replies, {}, '{"a') == ""


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "falcon"])
@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": 4}])
def test_forced_tokens_are_split_as_the_tokenizer_splits(shared_data, name, layout):
    path = shared_data / "vocab" / f"ggml-vocab-{name}.gguf"
    written = json.dumps(INSTANCE, **layout)
    tokens = snug("tokenize", path, "-p", written, "--no-bos", "--json").json()["tokens"]
    with Replies(path) as real:
        tokens.append(real.end)
        answer = real.ask(formatted(ORDER), tokens=tokens, lookahead=8)
    assert answer.outcome == "ended"
    forced = answer.figures["forced"]
    wrong = [at for at, ids in enumerate(forced) if ids != tokens[at : at + len(ids)]]
    # Only the width of the first indentation is a matter of luck.
    assert all(b"c" not in b"".join(real.tokens[i] for i in tokens[:at]) for at in wrong)
    assert sum(len(ids) > 0 for ids in forced) > len(tokens) / 2
