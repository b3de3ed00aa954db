"""Reasoning, content and calls, in the syntax that each model's own template writes."""

import json
import random

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jsonschema import Draft202012Validator
from support.replies import ARGUMENTS, CONTENT, formatted, load, tool
from support.schemas import array, integer, number, random_schema, strict, text

EDIT = {
    "type": "object",
    "properties": {
        "path": text(),
        "body": text(),
        "line": integer(),
        "force": {"type": "boolean"},
        "note": {"anyOf": [text(), {"type": "null"}]},
        "anything": {},
        "spans": array(strict(start=number(), tag=text(enum=["a", "b"]))),
    },
    "required": ["path"],
}
TOOLS = [tool("edit", EDIT), tool("edit_all", {"type": "object", "properties": {}})]
FIRST = {
    "line": -12,
    "path": "42",
    "body": '  if (a < b) {\n\t"\\\U0001f600</p>\n</param <|"| }\n',
    "force": True,
    "note": None,
    "anything": "7 days",
    "spans": [{"tag": "b", "start": 0.5}],
}
CALLS = [
    ("edit", FIRST),
    ("edit_all", {}),
    ("edit", {"path": "", "note": "Nonesuch", "anything": 7}),
]
THOUGHT = "Is 1 < 2 \U0001f914?\n\nYes </thin [so]."
SAID = 'Voil\xe0 \U0001f600:\n\n<tool_cal [TOOL {"name": <|x'

# What a template writes of a message (reasoning beside calls or content, content beside calls, how
# many calls), and what ends it.
TEMPLATES = {
    "HuggingFaceTB-SmolLM3-3B": ("", 0, "<|im_end|>"),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ("", 3, "<|im_end|>"),
    "Qwen-Qwen2.5-7B-Instruct": ("content", 3, "<|im_end|>"),
    "Qwen-Qwen3-0.6B": ("content thought reason", 3, "<|im_end|>"),
    "Qwen3-Coder": ("content", 3, "<|im_end|>"),
    "Qwen3.5-4B": ("content thought reason", 3, "<|im_end|>"),
    "google-gemma-2-2b-it": ("", 0, "<end_of_turn>"),
    "google-gemma-4-31B-it": ("thought", 3, "<turn|>"),
    "meta-llama-Llama-3.1-8B-Instruct": ("", 1, "<|eot_id|>"),
    "microsoft-Phi-3.5-mini-instruct": ("", 0, "<|end|>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("", 3, "</s>"),
    "openai-gpt-oss-120b": ("thought reason", 1, "</s>"),
}

# As much of a template as tells its style, and a call of f with {"a": 1} in it.
HERMES, XML = "<tool_call>arguments</tool_call></think>", "<tool_call><function=<parameter=</think>"
LLAMA, HARMONY = '<|start_header_id|>ipython"parameters": ', "<|channel|><|message|>"
GEMMA, MISTRAL = "<|tool_call>call:<channel|>", "[TOOL_CALLS][ARGS][/THINK]"
DEEPSEEK = "<\uff5ctool\u2581sep\uff5c>```json</think>"
WRITTEN = [
    (HERMES, '<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>'),
    (XML, "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"),
    (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}'),
    (LLAMA, '{"name": "f", "arguments": {"a": 1}}'),
    (HARMONY, '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}<|call|>'),
    (GEMMA, '<|tool_call>call:f{<|"|>a<|"|>: 1}<tool_call|>'),
    (MISTRAL, '[TOOL_CALLS]f[ARGS]{"a": 1}'),
    (MISTRAL, '[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}'),
    ("[TOOL_CALLS]", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]'),
    ("<|tool_call|><|start_of_role|>", '<tool_call>[{"name": "f", "arguments": {"a": 1}}]'),
    ("<|tool_call|><|start_of_role|>", '<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]'),
    (
        DEEPSEEK,
        '<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f\n```json\n{"a": 1}\n```'
        "<|tool_call_end|><|tool_calls_end|>".translate({ord("|"): 0xFF5C, ord("_"): 0x2581}),
    ),
]
STYLES = list(dict(WRITTEN))
SIMPLE = {"tools": [tool("f", strict(a=integer())), tool("g", strict())]}


def read_template(shared_data, name):
    return (shared_data / "templates" / f"{name}.jinja").read_text()


def render(source, messages, **variables):
    """With the settings of transformers."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    jinja.filters["tojson"] = lambda item, **how: json.dumps(item, ensure_ascii=False, **how)
    known = {"bos_token": "<s>", "eos_token": "</s>", "strftime_now": str, "enable_thinking": True}
    return jinja.from_string(source).render(messages=messages, **known, **variables)


def write_message(source, tools, end, reasoning, content, calls):
    """The prompt, and what the template writes after it."""
    question = {"role": "user", "content": "Go."}
    message = {"role": "assistant", "content": content}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    if calls:
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        message["tool_calls"] = [{"id": "a1B2c3D4e", "function": f} for f in functions]
    prompt = render(source, [question], tools=tools, add_generation_prompt=True)
    whole = render(source, [question, message], tools=tools, add_generation_prompt=False)
    assert whole.startswith(prompt)
    return prompt, whole[len(prompt) :].split(end)[0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_back(shared_data, replies, plain_replies, name):
    source, (writes, most_calls, end) = read_template(shared_data, name), TEMPLATES[name]
    tools = TOOLS if most_calls else None
    messages = [(THOUGHT * ("reason" in writes), SAID, [])]
    if most_calls:
        messages += [(THOUGHT * ("thought" in writes), "", CALLS[:most_calls])]
        messages += [("", SAID * ("content" in writes), CALLS[1:2])]
    for message in messages:
        prompt, written = write_message(source, tools, end, *message)
        for driver in (replies, plain_replies):
            for seed in (None, 0, 1, 2):
                answer = driver.say({"tools": tools}, written, source, seed, prompt=prompt)
                assert answer.message() == message, written
    if not most_calls:
        assert "no syntax for tool calls" in replies.ask({"tools": TOOLS}, source).error


def test_deepseek_reasons_from_the_start_and_is_not_shown_tools(shared_data, replies):
    source = read_template(shared_data, "deepseek-ai-DeepSeek-R1-Distill-Llama-8B")
    prompt = render(source, [{"role": "user", "content": "Go."}], add_generation_prompt=True)
    answer = replies.say({}, f"{THOUGHT}\n</think>\n\n{SAID}", source, prompt=prompt)
    assert answer.message() == (THOUGHT, SAID, [])
    assert "does not show" in replies.ask({"tools": TOOLS}, source, prompt=prompt).error


@pytest.mark.parametrize(("style", "written"), WRITTEN)
def test_tool_choice_is_obeyed(replies, style, written):
    def outcome(**more):
        return replies.say(SIMPLE | more, written, style).outcome

    for seed in (None, 0, 1):
        assert replies.say(SIMPLE, written, style, seed).message() == ("", "", [("f", {"a": 1})])
    assert outcome(tool_choice="required") == "ended"
    assert outcome(tool_choice={"type": "function", "function": {"name": "f"}}) == "ended"
    assert outcome(tool_choice={"type": "function", "function": {"name": "g"}}) == "refused"
    assert outcome(tool_choice="none") == "refused"
    assert outcome(**formatted(strict(name=text()))) == "ended"
    assert replies.say(SIMPLE, written.replace("1", "1.5"), style).outcome == "refused"
    for evasion in ("", "No.", "<|channel|>final<|message|>No."):
        assert (
            replies.say(SIMPLE | {"tool_choice": "required"}, evasion, style).outcome == "refused"
        )


@pytest.mark.parametrize(("style", "written"), [WRITTEN[i] for i in (0, 1, 5, 6, 8, 9)])
def test_parallel_calls_can_be_ruled_out(replies, style, written):
    assert len(replies.say(SIMPLE, written * 2, style).message()[2]) == 2
    single = SIMPLE | {"parallel_tool_calls": False}
    assert replies.say(single, written, style).outcome == "ended"
    assert replies.say(single, written * 2, style).outcome == "refused"


@pytest.mark.parametrize("style", STYLES)
def test_random_calls_meet_their_tools_schemas(replies, style):
    finished = 0
    for seed in range(60):
        rng = random.Random(seed)
        schemas = {"f": strict(a=random_schema(rng), b=random_schema(rng)), "fg": EDIT, "h": {}}
        tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]
        body = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": seed % 2 == 0}
        answer = replies.walk(body, seed, style, steps=1500)
        assert answer.outcome in ("ended", "length") or "tools[0]" in answer.error, answer
        if answer.outcome == "ended":
            finished += 1
            assert answer.calls and not answer.content and (seed % 2 == 0 or len(answer.calls) == 1)
            for name, arguments in answer.parsed_calls():
                Draft202012Validator(schemas[name]).validate(arguments)
    assert finished >= 25


@pytest.mark.parametrize("style", STYLES)
def test_a_document_may_follow_reasoning_and_yield_to_a_call(replies, style):
    schema = {"anyOf": [strict(name=text(enum=["f", "x"]), parameters=integer()), array(integer())]}
    for seed in range(25):
        answer = replies.walk(SIMPLE | formatted(schema), seed, style, steps=1500)
        assert answer.outcome in ("ended", "length")
        if answer.outcome == "ended" and not answer.calls:
            Draft202012Validator(schema).validate(load(answer.content))


@pytest.mark.parametrize(
    ("style", "prompt", "written"),
    [
        (HERMES, "", "\n<think>\nHm.\n</think>\n\nSo."),
        (HERMES, "assistant\n<think>\n", "Hm.</think>So."),
        (MISTRAL, "", "[THINK]Hm.[/THINK]So."),
        (GEMMA, "", "<|channel>thought\nHm.<channel|>So."),
        (HARMONY, "<|channel|>analysis<|message|>", "Hm.<|end|><|start|>assistant"
         "<|channel|>final<|message|>So."),
    ],
)  # fmt: skip
def test_reasoning_is_split_off_and_stays_free(replies, style, prompt, written):
    assert replies.say({}, written, style, prompt=prompt).message() == ("Hm.", "So.", [])
    body, document = formatted(array(integer())), written.replace("So.", "[1]")
    assert replies.say(body, document, style, prompt=prompt).message() == ("Hm.", "[1]", [])
    assert replies.say(body, written, style, prompt=prompt).outcome == "refused"
    unfinished = written[: written.index("Hm.") + 3]
    assert replies.say(body, unfinished, style, prompt=prompt).outcome == "refused"


@pytest.mark.parametrize(
    ("style", "written"),
    [
        (HERMES, "  <thin"),
        (HERMES, "Use <think> like <<tool_call "),
        (HERMES, "a" + " \n" * 50 + "b\n"),
        (LLAMA, '{"name": "fred", "age": 3}'),
        (LLAMA, '{"name": "f", "age": 3}'),
        (LLAMA, '{"name": "f"'),
        (MISTRAL, "[[TOOL_CALLS"),
        ("", " <think>a</think> <tool_call> "),
    ],
)
def test_what_only_looks_like_a_marker_is_kept(plain_replies, style, written):
    for seed in (None, 0, 1):
        for end in (True, False):
            answer = plain_replies.say(SIMPLE if style else {}, written, style, seed, end)
            assert (answer.reasoning, answer.content, answer.calls) == ("", written, [])


def test_parts_are_streamed_as_they_come(replies):
    written = "Hi<tool_call><function=edit><parameter=path>\nab"
    pushes = replies.say({"tools": TOOLS}, written, XML, seed=0, end=False).pushes
    assert pushes[:2] == [[(CONTENT, "H")], [(CONTENT, "i")]]
    assert pushes[-3:] == [[(ARGUMENTS, "a")], [(ARGUMENTS, "b")], []]


def test_broken_bytes_and_stray_special_tokens_are_not_passed_on(replies):
    answer = replies.say({}, b"a\xf0\x9f\x98b\x80<|unrelated|></think>\xe4", HERMES)
    assert answer.content == "a\ufffdb\ufffd\ufffd"


def test_harmony_joins_messages_and_survives_an_unknown_header(replies):
    written = "<|channel|>commentary<|message|>One.<|end|><|start|>assistant"
    answer = replies.say(
        {}, written + "<|channel|>final<|message|>Two.<|return|>", HARMONY, end=False
    )
    assert answer.message() == ("", "One.\nTwo.", [])
    assert replies.say({}, "<|channel|>odd<|message|> text", HARMONY).content == "text"


@pytest.mark.parametrize("style", STYLES)
def test_any_tokens_may_be_pushed(replies, style):
    rng = random.Random(0)
    for _ in range(30):
        tokens = replies.cut(dict(WRITTEN)[style] * 2, seed=1)
        tokens[rng.randrange(len(tokens))] = rng.randrange(-1, len(replies.tokens) + 2) % 400
        assert replies.ask(SIMPLE, style, tokens=tokens, unmasked=True).outcome in (
            "ended",
            "length",
        )


def test_a_loose_tool_keeps_what_can_be_enforced(replies):
    schema = strict(a=array(integer(maximum=5), uniqueItems=True), b=text(pattern="(?i)x"))
    call = '[TOOL_CALLS]f[ARGS]{"b": "y", "a": [%d]}'
    loose = {"tools": [tool("f", schema)]}
    assert replies.say(loose, call % 5, MISTRAL).outcome == "ended"
    assert replies.say(loose, call % 6, MISTRAL).outcome == "refused"
    assert "uniqueItems" in replies.ask({"tools": [tool("f", schema, strict=True)]}, MISTRAL).error


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tools": {}}, "tools must be an array"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"tools": [tool("a b", {})]}, "name"),
        ({"tools": [tool("f", [])]}, "parameters"),
        ({"tools": [tool("f", {}), tool("f", {})]}, "two tools are named f"),
        ({"tools": [tool("f", text(), strict=True)]}, "no object meets"),
        ({"tool_choice": "required"}, "tools has none"),
        (SIMPLE | {"tool_choice": "any"}, "tool_choice must be"),
        (SIMPLE | {"tool_choice": {"type": "function", "function": {"name": "x"}}}, "asks for x"),
        (SIMPLE | {"parallel_tool_calls": 1}, "parallel_tool_calls"),
    ],
)
def test_a_wrong_request_names_its_fault(replies, body, cause):
    assert cause in replies.ask(body, HERMES).error
