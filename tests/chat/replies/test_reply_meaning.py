"""Markers that a model quotes, drafts, forgets or garbles. The mask must let all of it through."""

import json
import random

import pytest
from chat.replies.test_reply_styles import (
    DEEPSEEK,
    GEMMA,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL,
    SIMPLE,
    WRITTEN,
    XML,
)
from support.replies import ARGUMENTS, CONTENT, MARKERS, REASONING, formatted, tool
from support.schemas import array, integer, strict, text

CALL = ("f", {"a": 1})
GRANITE = "<|tool_call|><|start_of_role|></think>"
TAGGED = [(style, call) for style, call in WRITTEN if call[0] != "{" and style != HARMONY]
CALLS = dict(TAGGED) | {
    XML: "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    GRANITE: '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]',
}
THINK = ("<think>", "</think>")
THOUGHTS = dict.fromkeys([HERMES, XML, GRANITE, DEEPSEEK], THINK)
THOUGHTS |= {GEMMA: ("<|channel>thought\n", "<channel|>"), MISTRAL: ("[THINK]", "[/THINK]")}
NEXT = "<|end|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
WRITTEN_BY = {HARMONY: f"{NEXT}<|constrain|><|call|><|return|>", GEMMA: "<|tool_response>"}


@pytest.fixture
def read(replies, plain_replies):
    """The message, which must be the same however it is cut into tokens."""

    def tokens_of(driver, style, written, seed):
        """A model has no special tokens for another family's markers."""
        own = f"{style}{CALLS.get(style)}{WRITTEN_BY.get(style)}{THOUGHTS.get(style)}"
        for token in driver.cut(written, seed):
            spelling = driver.tokens[token].decode(errors="replace")
            is_foreign = spelling in MARKERS and spelling not in own
            yield from driver.cut(spelling, 0) if is_foreign else [token]

    def read_message(style, written, body=SIMPLE, prompt=""):
        first, *others = (
            driver.ask(
                body,
                style,
                tokens=[*tokens_of(driver, style, written, seed), driver.end],
                prompt="f, g and w are tools: call, calculate, call_me.\n" + prompt,
            ).message()
            for driver in (replies, plain_replies)
            for seed in (None, 0, 1, 2)
        )
        assert others == [first] * len(others)
        return first

    return read_message


def tag_of(call):
    return call[: call.index("]" if call[0] == "[" else ">") + 1]


@pytest.mark.parametrize(("style", "call"), [*TAGGED, (XML, CALLS[XML])])
def test_a_quoted_call_is_prose(read, style, call):
    tag = tag_of(call)
    for written in [
        f"A call sits in `{tag}` tags.",
        f"A call starts with {tag} and a name, or with {tag}",
        f'It is "{tag}".',
        f"The tag is:\n{tag}\nThen comes a name.",
        f"Write `{call}` to call it.",
        f"Write {call} to call it.",
        f"Like this:\n````xml\n{call}\n````",
        f"~~~\n{call}\n{call}\n~~~\nThat makes two.",
        "For example:\n"
        + call.replace('"f"', '"any"').replace("f[", "any[").translate({ord("f"): "F"}),
    ]:
        assert read(style, written) == ("", written, [])


@pytest.mark.parametrize("style", [HERMES, XML, GEMMA, MISTRAL, GRANITE, DEEPSEEK])
def test_an_answer_may_open_with_a_quoted_tag(read, style):
    written = tag_of(CALLS[style]) + " is the tag."
    assert read(style, written) == ("", written, [])


@pytest.mark.parametrize("style", CALLS)
@pytest.mark.parametrize(
    "prose", ["Sure.", "A ` tick.\n", "An open `tick\n", "```\nx\n```\n", "```\nopen\n", "Calling "]
)
def test_a_call_after_prose_is_made(read, style, prose):
    assert read(style, prose + CALLS[style]) == ("", prose.strip(), [CALL])


@pytest.mark.parametrize("style", [HERMES, XML, GEMMA, MISTRAL])
def test_a_call_in_a_sentence_is_made_with_those_that_follow_it(read, style):
    assert read(style, f"Calling {CALLS[style]}\n{CALLS[style]}") == ("", "Calling", [CALL] * 2)


@pytest.mark.parametrize("style", CALLS)
def test_without_calls_a_tag_may_be_quoted_but_not_used(read, replies, style):
    body, call = SIMPLE | {"tool_choice": "none"}, CALLS[style]
    assert read(style, f"Write `{call}`.", body) == ("", f"Write `{call}`.", [])
    assert replies.say(body, "Sure.\n" + tag_of(call), style, end=False).outcome == "refused"


@pytest.mark.parametrize("style", [HERMES, XML, GEMMA, MISTRAL])
def test_a_call_that_has_begun_is_held_to_its_schema(replies, style):
    for prose in ("", "Sure.\n"):
        assert (
            replies.say(
                SIMPLE, prose + CALLS[style].replace("1}", "[]}").replace("\n1", "\nx"), style
            ).outcome
            == "refused"
        )


def test_a_call_is_led_to_name_its_tool_first(replies):
    for prose in ("", "Sure.\n"):
        assert replies.say(SIMPLE, prose + '<tool_call>\n{"arguments"', HERMES).outcome == "refused"


@pytest.mark.parametrize("style", CALLS)
def test_a_call_without_its_opening_tag_is_made(read, style):
    bare = CALLS[style].removeprefix(tag_of(CALLS[style])).lstrip(" ")
    for prose in ("", "I will do it.\n\n"):
        assert read(style, prose + bare) == ("", prose.strip(), [CALL])
    assert read(style, bare, SIMPLE | {"tool_choice": "required"}) == ("", "", [CALL])
    quoted = f"````\n{bare}\n````"
    assert read(style, quoted) == ("", quoted, [])


@pytest.mark.parametrize("style", [HERMES, XML, GEMMA])
def test_a_call_without_its_closing_tag_is_made(read, style):
    unclosed = CALLS[style][: CALLS[style].rindex("<")]
    assert (
        read(style, unclosed)
        == read(style, unclosed.removeprefix(tag_of(unclosed)))
        == ("", "", [CALL])
    )
    assert read(style, unclosed + CALLS[style]) == ("", "", [CALL] * 2)


def test_json_that_only_resembles_a_call_is_content(read):
    call = '{"name": "f", "arguments": {"a": 1}}'
    for written in [f"It would be:\n{call}", f"{call} is one.", call.replace("1", '"x"')]:
        assert read(HERMES, written) == ("", written, [])
    assert read(HERMES, call, SIMPLE | formatted(True)) == ("", call, [])


@pytest.mark.parametrize("name", ["c", "call", "calculate", "call_me"])
def test_gemma_may_leave_out_the_word_call(read, name):
    for start in ("<|tool_call>call:", "<|tool_call>:", "<|tool_call>"):
        body = {"tools": [tool(name, strict())]}
        assert read(GEMMA, start + name + "{}<tool_call|>", body) == ("", "", [(name, {})])


@pytest.mark.parametrize("style", THOUGHTS)
@pytest.mark.parametrize("choice", [{}, {"tool_choice": "required"}, formatted(integer())])
def test_a_call_ends_reasoning_that_was_left_open(read, style, choice):
    start, call = THOUGHTS[style][0], CALLS[style]
    expected = ("Hm.", "", [CALL])
    assert read(style, f"{start}Hm.\n\n{call}", SIMPLE | choice) == expected
    assert read(style, f"Hm.{call}\n", SIMPLE | choice, prompt=start) == expected
    drafted = f"Maybe\n{call}\nor not."
    assert read(style, f"{start}{drafted}\n{call}", SIMPLE | choice) == (drafted, "", [CALL])


@pytest.mark.parametrize("style", [HERMES, XML, GEMMA, MISTRAL])
def test_open_reasoning_may_end_in_several_calls(read, style):
    assert read(style, f"{THOUGHTS[style][0]}Hm.\n{CALLS[style] * 3}") == ("Hm.", "", [CALL] * 3)


def test_gemma_ends_open_reasoning_by_asking_for_the_response(replies):
    written = f"<|channel>thought\nHm.{CALLS[GEMMA]}<|tool_response>"
    assert replies.say(SIMPLE, written, GEMMA, end=False).message() == ("Hm.", "", [CALL])


@pytest.mark.parametrize("style", THOUGHTS)
def test_a_call_that_is_only_drafted_stays_reasoning(read, replies, style):
    (start, end), call = THOUGHTS[style], CALLS[style]
    for thought in [f"Maybe\n{call}", f"{call}\nNo.", *(f"Try\n{call[:n]}" for n in (11, 24, 42))]:
        thought = thought.rstrip(' \n"')
        assert read(style, f"{start}{thought}{end}So.") == (thought, "So.", [])
        assert read(style, f"{start}{thought}\n{end}{call}") == (thought, "", [CALL])
    cut = replies.say(SIMPLE, f"{start}Maybe\n{call}", style, end=False)
    assert (cut.reasoning, cut.calls) == (f"Maybe\n{call}", [])


@pytest.mark.parametrize("style", THOUGHTS)
@pytest.mark.parametrize("body", [{}, SIMPLE])
def test_a_quoted_end_of_reasoning_does_not_end_it(read, style, body):
    start, end = THOUGHTS[style]
    for thought in [f"`{end}` ends it.", f'Print "{end}".', f"A {end} tag.", f"```\n{end}\n```"]:
        assert read(style, f"{start}{thought}\n{end}So.", body) == (thought, "So.", [])
        assert read(style, f"{start}Hm.{end}{thought}", body)[1] == thought
    for thought in ["A lone ` tick", "An open `tick", "```\nopen\n", "It is 4 ", 'Say "hi"']:
        answer = "So:\n```c\nx\n```"
        assert read(style, start + thought + end + answer, body) == (thought.strip(), answer, [])


def xml_call(**values):
    parameters = (f"<parameter={key}>\n{item}\n</parameter>\n" for key, item in values.items())
    return f"<tool_call>\n<function=w>\n{''.join(parameters)}</function>\n</tool_call>"


def gemma_call(**values):
    members = (f'{key}:<|"|>{item}<|"|>' for key, item in values.items())
    return f"<|tool_call>call:w{{{','.join(members)}}}<tool_call|>"


WRITERS = {
    XML: xml_call,
    GEMMA: gemma_call,
    HERMES: lambda **v: f"<tool_call>{json.dumps({'name': 'w', 'arguments': v})}</tool_call>",
    MISTRAL: lambda **v: f"[TOOL_CALLS]w[ARGS]{json.dumps(v)}",
    LLAMA: lambda **v: json.dumps({"name": "w", "parameters": v}),
    HARMONY: lambda **v: f"<|channel|>commentary to=functions.w<|message|>{json.dumps(v)}",
}
WRITE = {"tools": [tool("w", strict(a=text(), b=text()))]}
VALUES = [
    'END = "</parameter>"\nprint(END)',
    "a\n</parameter>\nb",
    'tail = "</parameter></function></tool_call>"',
    "a\n</function>\n</tool_call>\nb",
    'START = "<parameter="',
    "a\n<parameter=x>\nb",
    '<parameters>\n<parameter name="x">\n1\n</parameter>\n</parameters>',
    "<tool_call> </tool_call> <think> </think> <channel|> <tool_call|> <|python_tag|>",
    "[TOOL_CALLS] [ARGS] [/THINK] <|end|> <|call|> <|message|>",
    "Q = '<|\"|>'",
    'Wrap it in <|"|>this<|"|>, always.',
    f"Call so:\n{xml_call(a='1', z='2')}\nThat is all.",
    xml_call(b="1"),
    f"Call so: {gemma_call(a='1', z='')} That is all.",
]


@pytest.mark.parametrize("style", WRITERS)
@pytest.mark.parametrize("value", VALUES)
def test_a_value_may_hold_any_marker(read, style, value):
    for values in ({"a": value, "b": "x"}, {"a": "x", "b": value}):
        assert read(style, WRITERS[style](**values), WRITE) == ("", "", [("w", values)])


@pytest.mark.parametrize("style", [XML, GEMMA, HERMES])
@pytest.mark.parametrize("value", [VALUES[0], VALUES[7], VALUES[-3]])
def test_markers_in_values_survive_open_reasoning_and_a_second_call(read, style, value):
    values = {"a": value, "b": value}
    written = WRITERS[style](**values)
    assert read(style, written * 2, WRITE) == ("", "", [("w", values)] * 2)
    assert read(style, f"{THOUGHTS[style][0]}Hm.\n{written}", WRITE) == ("Hm.", "", [("w", values)])


@pytest.mark.parametrize(
    ("style", "value"),
    [
        (XML, "</parameter>"),
        (XML, "a\n</parameter>\n</parameter>\n"),
        (XML, "a\n</parameter>\n</function>\nb"),
        (XML, "a\n</parameter>\n</function>\n</tool_call>\nb"),
        (GEMMA, 'a<|"|>}<tool_call|>b'),
    ],
)
def test_the_last_value_may_hold_the_whole_end_of_a_call(read, style, value):
    values = {"a": "x", "b": value}
    assert read(style, WRITERS[style](**values), WRITE) == ("", "", [("w", values)])
    values = {"a": "x", "b": "y"}
    assert read(style, WRITERS[style](**values) + "Done.", WRITE) == ("", "Done.", [("w", values)])


def test_a_value_ends_where_the_model_forgot_its_mark(read):
    written, expected = xml_call(a="x", b="y"), ("", "", [("w", {"a": "x", "b": "y"})])
    assert read(XML, written.replace("</parameter>\n", ""), WRITE) == expected
    assert read(XML, written.replace("</parameter>\n", "", 1), WRITE) == expected
    assert read(XML, written.replace("</function>\n", ""), WRITE) == expected
    assert read(XML, written.replace("\n</parameter>", "</parameter>"), WRITE) == expected


@pytest.mark.parametrize("style", [XML, GEMMA])
def test_a_call_cannot_end_without_a_required_value(replies, style):
    assert replies.say(WRITE, WRITERS[style](a="x"), style, end=False).outcome == "refused"


@pytest.mark.parametrize("word", ["null", "None"])
def test_a_nullable_xml_value_may_be_null(read, word):
    body = {"tools": [tool("w", strict(a=text(nullable=True)))]}
    assert read(XML, xml_call(a=word), body) == ("", "", [("w", {"a": None})])


def test_a_doubt_holds_back_only_what_it_must(replies):
    def last_parts(written):
        return replies.say(WRITE, written, XML, seed=0, end=False).pushes[-2]

    assert last_parts(f"<think>Try\n{xml_call(a='x', b='y')}\nNo") == [(REASONING, "o")]
    assert last_parts("<think>Use `</think>` so") == [(REASONING, "o")]
    assert last_parts("Use `<tool_call><function=w><parameter=a>` so") == [(CONTENT, "o")]
    assert last_parts("<tool_call><function=w><parameter=a>\n</parameter> so") == [(ARGUMENTS, "o")]


def test_a_doubt_may_outgrow_what_can_be_held_back(replies):
    def message(written, body=WRITE):
        return replies.say(body, written, XML, unmasked=True).message()

    values = {"a": "x", "b": "A line.\n" * 2200}
    call = xml_call(**values)
    assert message(f"<think>Hm.\n{call}") == ("Hm.", "", [("w", values)])
    assert message(f"```\n{call}\n```") == ("", f"```\n{call}\n```", [])
    assert message(f"<think>```\n</think>{values['b']}", {}) == ("```", values["b"], [])
    many = xml_call(a="x", b="y") * 50
    assert len(message(f"<think>Hm.\n{many}")[2]) == 50


@pytest.mark.parametrize("body", [{}, SIMPLE])
@pytest.mark.parametrize("prompt", ["", "<|channel>thought\n<channel|>"])
def test_gemmas_thoughts_stay_out_of_the_content(read, body, prompt):
    for written, reasoning, content in [
        ("<|channel>thought\nHm.<channel|>So.", "Hm.", "So."),
        ("<|channel>\nHm.<channel|>So.", "Hm.", "So."),
        ("<channel|>So.", "", "So."),
        ("<|channel>thought\nHm.<channel|><|channel>thought\nAh.<channel|>So.", "Hm.\nAh.", "So."),
        ("Well.<|channel>thought\nHm.<channel|>So.", "Hm.", "Well.\nSo."),
        ("Use `<|channel>thought` and <channel|>.", "", "Use `<|channel>thought` and <channel|>."),
    ]:
        assert read(GEMMA, written, body, prompt=prompt) == (reasoning, content, [])
    reasoning, content, _ = read(GEMMA, "Well, <|channel>thought\nHm.<channel|>so.", body)
    assert (reasoning, content.split()) == ("Hm.", ["Well,", "so."])


def test_gemma_may_think_once_before_a_document(read, replies):
    thought, body = "<|channel>thought\nHm.<channel|>", formatted(array(integer()))
    assert read(GEMMA, thought + "[1]", body, prompt="<channel|>") == ("Hm.", "[1]", [])
    assert replies.say(body, thought * 2, GEMMA, end=False).outcome == "refused"


@pytest.mark.parametrize("style", THOUGHTS)
def test_reasoning_may_be_opened_again(read, style):
    start, end = THOUGHTS[style]
    for prompt in (start, start + end):
        assert read(style, f"{start}Hm.{end}So.", prompt=prompt) == ("Hm.", "So.", [])
    if style != DEEPSEEK:
        assert read(style, f"{CALLS[style]}{start}Hm.{end}So.") == ("Hm.", "So.", [CALL])


@pytest.mark.parametrize("body", [{}, SIMPLE])
@pytest.mark.parametrize(
    ("written", "reasoning"),
    [
        ("<|channel|>odd<|message|>So.", ""),
        ("<|channel|>commentary?<|message|>So.", ""),
        ("<|channel|>final <|constrain|>markdown<|message|>So.", ""),
        ("<|channel|>final<|channel|>final<|message|>So.", ""),
        ("<|channel|>commentary to=assistant<|channel|>final<|message|>So.", ""),
        (f"assistant{FINAL}So.", ""),
        (f"<|start|>assistant{FINAL}So.", ""),
        ("<|message|>So.", ""),
        ("<|channel|>final So.", ""),
        ("So.", ""),
        (f"<|channel|>??{NEXT}{ANALYSIS}Hm.{NEXT}{FINAL}So.", "Hm."),
        (f"<|channel|>commentary 2?{NEXT}{FINAL}So.", ""),
        (f"<|channel|>\u2013\u2013analysis code<|message|>Hm.{NEXT}{FINAL}So.", "Hm."),
        (f"<|channel|>analysis Hm.{NEXT}{FINAL}So.", "Hm."),
        (f"{ANALYSIS}Hm.<|end|>{FINAL}So.", "Hm."),
        (f"{ANALYSIS}Hm.<|start|>assistant{FINAL}So.", "Hm."),
        (f"{ANALYSIS}Hm.{FINAL}So.", "Hm."),
        (f"{ANALYSIS}Hm.<|end|><|start|>final<|message|>So.", "Hm."),
        (f"{ANALYSIS}It is 4 {NEXT}{FINAL}So.", "It is 4"),
        (f"{ANALYSIS}```\nHm.{NEXT}{FINAL}So.", "```\nHm."),
    ],
)
def test_a_malformed_harmony_header_is_not_content(read, body, written, reasoning):
    assert read(HARMONY, written, body) == (reasoning, "So.", [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.f code<|message|>",
        " to=functions.f<|channel|>analysis<|message|>",
        "<|channel|>commentary<|channel|>commentary to=functions.f <|constrain|> json<|message|>",
        "<|channel|>commentary to=functions.f json",
        f"{ANALYSIS}<|channel|>commentary to=functions.f<|message|>",
    ],
)
def test_a_malformed_harmony_header_still_calls(read, replies, header):
    assert read(HARMONY, header + '{"a":1}') == ("", "", [CALL])
    assert replies.say(SIMPLE, header.replace("s.f", "s.x"), HARMONY).outcome == "refused"


def test_harmony_may_leave_reasoning_open_before_a_forced_answer(read):
    call, body = dict(WRITTEN)[HARMONY], SIMPLE | {"tool_choice": "required"}
    assert read(HARMONY, f"{ANALYSIS}Hm.{call}", body) == ("Hm.", "", [CALL])
    assert read(HARMONY, f"{ANALYSIS}Hm.{FINAL}1", formatted(integer())) == ("Hm.", "1", [])


def test_harmony_keeps_quoted_markers_and_hides_calls_of_unknown_tools(read):
    said = f"Use `{NEXT}{FINAL}` or the <|channel|> and <|end|> tokens.\n```\n<|return|>\n```"
    assert read(HARMONY, f"{ANALYSIS}{said}\n{NEXT}{FINAL}{said}") == (said, said, [])
    written = "<|channel|>commentary to=browser.search<|message|>{}"
    assert read(HARMONY, written, {}) == ("{}", "", [])


@pytest.mark.parametrize("style", [*CALLS, HARMONY])
def test_jumbled_markers_lead_to_no_dead_end_and_no_invalid_call(replies, style):
    call = CALLS.get(style, dict(WRITTEN)[HARMONY])
    scraps = [*THOUGHTS.get(style, (ANALYSIS, NEXT)), call, call, "`", "\n```\n", " ", "\n", "Hm"]
    for seed in range(80):
        rng = random.Random(seed)
        pieces = rng.choices([*scraps, call[: rng.randrange(len(call))]], k=rng.randrange(1, 7))
        answer = replies.walk(SIMPLE, seed, style, "".join(pieces), steps=60)
        assert answer.outcome != "stuck"
        if answer.outcome == "ended":
            for name, arguments in answer.parsed_calls():
                assert {key: type(item) for key, item in arguments.items()} == {
                    "f": {"a": int},
                    "g": {},
                }[name]
