"""Conversations that a template refuses, or of which it drops a message, are adapted to it."""

import json
import random
import re

import pytest
from support import conversations as c
from support import histories as h
from support import vocabularies as v
from support.conversations import prompt, say
from tokenizers import AddedToken

NEMO, GPT_OSS = "mistralai-Mistral-Nemo-Instruct-2407", "openai-gpt-oss-120b"
QWEN, GEMMA_2, PHI = "Qwen3.5-4B", "google-gemma-2-2b-it", "microsoft-Phi-3.5-mini-instruct"
LLAMA, R1 = "meta-llama-Llama-3.1-8B-Instruct", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"
HERMES = "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use"
SPECIAL, MARKER = "<|special|>", "<|marker|>"
ASK = say("user", "Q")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its folder, and the ids of SPECIAL and MARKER."""
    tokenizer, folder = v.style("qwen2"), tmp_path_factory.mktemp("model")
    tokenizer.add_tokens([AddedToken(text, special=text == SPECIAL) for text in (SPECIAL, MARKER)])
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    v.write_folder(folder, tokenizer_json=tokenizer, tokenizer_config_json=config)
    return folder, tokenizer.token_to_id(SPECIAL), tokenizer.token_to_id(MARKER)


@pytest.fixture
def render(model, request, tmp_path):
    """Takes a shared template's name, or a template. Gives the prompt, or the error."""

    def run(template, body):
        path = tmp_path / "given.jinja"
        if "{" in template:
            path.write_text(template)
        else:
            path = request.getfixturevalue("shared_data") / "templates" / f"{template}.jinja"
        report = prompt(model[0], body, path)
        return report["text"] if "text" in report else "refused: " + report["error"]["message"]

    return run


def call(name="f", arguments="{}", call_id="call00001"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def asks(*calls, content=None, **more):
    return say("assistant", content, tool_calls=list(calls), **more)


def result(content, call_id="call00001"):
    return say("tool", content, tool_call_id=call_id)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("cut-arguments", "<function=list_dir>\n<parameter=path>\n/sr\n</parameter>\n</function>"),
        ("gptoss-content-and-reasoning", "analysis<|message|>Need a list.\n\nLooking.<|end|>"),
        ("gptoss-no-description", "// \ntype ping = (_: {\nhost?: string,\n})"),
        ("mistral-call-id", '[TOOL_RESULTS]{"content": a b, "call_id": "'),
        ("two-system", "<|im_start|>system\nBe brief.\n\nAnswer in French.<|im_end|>"),
    ],
)
def test_the_reported_requests(shared_data, render, name, shown):
    [row] = [
        r for r in json.loads((shared_data / "requests.json").read_text()) if r["name"] == name
    ]
    assert shown in render(row["template"], row["request"])


TWO_CALLS = [call("f"), call("g", call_id="call00002")]
A, B, S, T = say("assistant", "A"), say("assistant", "B"), say("system", "S"), say("system", "T")
EMPTY_ANSWER = say("assistant", "")
# A template, a conversation, and one that the template takes as it is and renders the same.
EQUIVALENTS = {
    "late system": (QWEN, [S, ASK, A, T, ASK], [S, ASK, A, say("user", "T\n\nQ")]),
    "dropped late system": (GPT_OSS, [ASK, A, T], [ASK, A, say("user", "T")]),
    "replaced system": (R1, [S, T, ASK], [say("system", "S\n\nT"), ASK]),
    "dropped developer": ("deepseek-ai-DeepSeek-V3.2", [say("developer", "S"), ASK], [S, ASK]),
    "no system role": (GEMMA_2, [S, ASK, A, ASK], [say("user", "S\n\nQ"), A, ASK]),
    "no question": (QWEN, [S], [say("user", "S")]),
    "only a system message": (NEMO, [S], [say("user", "S")]),
    "foreign ids": (
        NEMO,
        [S, ASK, asks(call(call_id="x"), content="A"), result("R", "x")],
        [ASK, asks(call(call_id=None)), result("R", None)],
    ),
    "neighbours": (
        GEMMA_2,
        [ASK, ASK, A, B, ASK],
        [say("user", "Q\n\nQ"), say("assistant", "A\n\nB"), ASK],
    ),
    "assistant first": (GEMMA_2, [A, ASK], [say("user", ""), A, ASK]),
    "user after a result": (
        NEMO,
        [ASK, asks(call()), result("R"), ASK],
        [ASK, asks(call()), result("R"), EMPTY_ANSWER, ASK],
    ),
    "refused second call": (
        LLAMA,
        [ASK, asks(*TWO_CALLS), result("2", "call00002"), result("1")],
        [ASK, asks(TWO_CALLS[0]), result("1"), asks(TWO_CALLS[1]), result("2", "call00002")],
    ),
    "refused text and reasoning": (
        GPT_OSS,
        [ASK, asks(call(), content="A", reasoning="R"), result("1")],
        [ASK, asks(call(), reasoning="R\n\nA"), result("1")],
    ),
    "dropped result": (
        "google-gemma-4-31B-it",
        [ASK, asks(call()), ASK, result("R")],
        [ASK, asks(call()), result("R"), ASK],
    ),
    "result without a call": (GPT_OSS, [result("R")], [say("user", "Result of a tool:\nR")]),
    "no tool roles": (
        PHI,
        [ASK, asks(call(arguments='{"a":1}')), result({"b": 2})],
        [
            ASK,
            say("assistant", '{"name": "f", "arguments": {"a": 1}}'),
            say("user", 'Result of f:\n{"b": 2}'),
        ],
    ),
}


@pytest.mark.parametrize("case", EQUIVALENTS)
def test_a_conversation_changes_no_more_than_it_must(render, case):
    template, given, equivalent = EQUIVALENTS[case]
    expected = render(template, equivalent)
    assert not expected.startswith("refused")
    assert render(template, given) == expected


@pytest.mark.parametrize("path", h.TEMPLATES, ids=lambda path: path.stem)
def test_any_conversation_is_shown_whole(model, path):
    """Where the template does so by itself, in its own bytes. No text becomes a special token."""
    folder, special, _ = model
    source = path.read_text()
    for seed in range(40):
        request = h.Author(random.Random(f"{path.stem}{seed}"), suffix=SPECIAL).request()
        report, wanted = prompt(folder, request, path), h.wanted_words(request, path.name)
        assert "error" not in report, (request, report)
        assert wanted <= h.words(report["text"]), request
        assert special not in report["tokens"], request
        unadapted = h.unadapted(source, request)
        if unadapted is not None and wanted <= h.words(unadapted):
            assert report["text"] == unadapted, request


@pytest.mark.parametrize("path", h.TEMPLATES, ids=lambda path: path.stem)
def test_the_stable_tokens_hold_as_an_adapted_conversation_grows(model, path):
    calls = [call("now", '{"a": "cu', "call_0"), call("now", "{}", "call_1")]
    steps = [asks(*calls, content="A"), result("1", "call_0"), result("2", "call_1")]
    messages = [S, T, A, ASK, say("user", "P"), *steps, say("user", "R")]
    for turn in range(2):
        first = prompt(model[0], {"messages": messages, "tools": [c.CLOCK]}, path)
        messages += [A, say("user", f"Turn {turn}")]
        following = prompt(model[0], {"messages": messages, "tools": [c.CLOCK]}, path)
        stable = first["stable_tokens"]
        assert following["tokens"][:stable] == first["tokens"][:stable]
        assert "R" in first["text"] and stable > len(first["tokens"]) // 8
        messages += [*steps, B, T, say("user", f"More {turn}")]


def test_text_that_is_refused_beside_a_call_goes_before_it(render):
    template = (
        "{% for m in messages %}{{ raise_exception('Both') if m.content and m.tool_calls }}"
        "<{{ m.content }}{{ m.tool_calls | map(attribute='function.name') | join }}>{% endfor %}"
    )
    assert render(template, [ASK, asks(call(), content="A"), result("R")]) == "<Q><A><f><R>"


def test_joined_texts_keep_their_writers(shared_data, model):
    folder, special, marker = model
    halves = [say("user", "<|mar"), say("user", "ker|>")]
    messages = [say("system", MARKER + SPECIAL), say("user", MARKER), *halves]
    messages += [asks(call(MARKER, json.dumps({MARKER: MARKER})), content=MARKER), result(MARKER)]
    tokens = prompt(folder, messages, shared_data / "templates" / f"{GEMMA_2}.jinja")["tokens"]
    assert (tokens.count(marker), tokens.count(special)) == (2, 0)


def ids_in(text):
    """Of the calls, and of the results by their content."""
    return re.findall(r'"id": "(.*?)"', text), dict(
        re.findall(r't": (.), "call_id": "(.*?)"', text)
    )


@pytest.mark.parametrize(
    "given",
    [
        ["toolu_01_same_start_a", "toolu_01_same_start_b", "a_same_end_of_id", "b_same_end_of_id"],
        ["call_0", "call_1", "call_0", "call_1"],
        ["abcdefgh0", "x", "abcdefgh0", "abcdefg-0"],
        ["", "", "", ""],
        [None] * 4,
    ],
    ids=str,
)
def test_new_ids_are_distinct_and_stay_with_their_results(render, given):
    messages, earlier = [ASK], []
    for first in (0, 2):
        results = [result(str(i), given[i]) for i in (first, first + 1)]
        messages += [asks(call(call_id=given[first]), call(call_id=given[first + 1]))]
        messages += results[::-1] if given[0] else results
        calls, by_content = ids_in(render(NEMO, messages))
        assert len(set(calls)) == first + 2 and all(
            re.fullmatch("[0-9A-Za-z]{9}", i) for i in calls
        )
        assert by_content == {str(i): call_id for i, call_id in enumerate(calls)}
        assert calls[:first] == earlier
        earlier = calls


def test_a_new_id_is_none_that_the_conversation_has(render):
    messages = [ASK, asks(call(call_id="x")), result("0", "x")]
    [made], _ = ids_in(render(NEMO, messages))
    calls, by_content = ids_in(
        render(NEMO, [*messages, asks(call(call_id=made)), result("1", made)])
    )
    assert calls[0] != calls[1] == made and list(by_content.values()) == calls


ONLY_OBJECTS = (
    "{{ messages[0].content }}{% for c in messages[1].tool_calls %}"
    "{{ dict(c.function.arguments.items()) | tojson }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("{", {}),
        ('{"pa', {"pa": None}),
        ('{"a": ', {"a": None}),
        ('{"a": [1, {"b": "}\\"', {"a": [1, {"b": '}"'}]}),
        ('{"a": "x\\u00', {"a": "x"}),
        ('{"a": 1, ', {"a": 1}),
        ('{"a": 1.', {"a": 1}),
        (" ", {}),
        ("null", {}),
        ("[1]", {"arguments": "[1]"}),
        ([1], {"arguments": [1]}),
        ('{"a": oops}', {"arguments": '{"a": oops}'}),
        ("{'a': 'a long text", {"arguments": "{'a': 'a long text"}),
        ('{"a":' * 70, {"arguments": '{"a":' * 70}),
    ],
    ids=lambda item: str(item)[:20],
)
def test_arguments_become_an_object(render, arguments, shown):
    assert json.loads(render(ONLY_OBJECTS, [ASK, asks(call(arguments=arguments))])[1:]) == shown


def test_kimi_numbers_its_calls(render):
    text = render(
        "Kimi-K2-Instruct", [ASK, asks(*TWO_CALLS), result("1"), result("2", "call00002")]
    )
    assert re.findall(r"Return of (.*)\n(.)", text) == [
        ("functions.f:0", "1"),
        ("functions.g:1", "2"),
    ]


def test_an_answer_that_quotes_a_marker_comes_back_unchanged(render):
    quoted = "Write <|channel|>final<|message|> first."
    messages = [ASK, asks(call(), reasoning=quoted), result("R"), say("assistant", quoted), ASK]
    assert (
        render(GPT_OSS, messages[:3]).count(quoted) == render(GPT_OSS, messages).count(quoted) == 1
    )


def tool_with(**properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def test_schemas_are_respelled_with_their_meaning(render):
    tool = tool_with(a={"type": ["integer", "null"]}, b={"enum": [1, 2], "default": 2})
    assert "// default: 2,\n" in render(GPT_OSS, {"messages": [ASK], "tools": [tool]})
    text = render(HERMES, {"messages": [ASK], "tools": [tool]})
    assert (
        '{"a": {"type": "integer", "nullable": true}, "b": {"enum": [1, 2], "default": 2}}' in text
    )


def test_a_template_that_needs_every_member_gets_them(render):
    template = (
        "{% for t in tools %}{% for p in t.function.parameters.properties.values() %}"
        "{{ '(' + p.type + p.description + ')' }}{% endfor %}"
        "{{ t.function.parameters.required + [] }}{% endfor %}"
        "{% for m in messages %}{{ '<' + m.content + '>' }}{{ m.name + ';' if m.role == 'tool' }}"
        "{% for c in m.tool_calls %}{{ c.type + ' ' + c.function.arguments }}{% endfor %}"
        "{% endfor %}"
    )
    tools = [tool_with(a={"anyOf": [{"type": "null"}, {"type": "integer"}]}), {"function": {}}]
    messages = [ASK, asks({"name": "f"}), say("tool", [1])]
    text = render(template, {"messages": messages, "tools": tools})
    assert text == "(integer)[][]<Q><>function {}<[1]>f;"


def test_an_empty_answer_becomes_a_space_where_it_is_refused(render):
    template = "{% for m in messages %}<{{ m.content or raise_exception('Empty') }}>{% endfor %}"
    assert render(template, [ASK, say("assistant", None, reasoning="R"), ASK]) == "<Q>< ><Q>"


def test_an_adapted_answer_can_be_continued(render):
    text = render(GEMMA_2, {"messages": [S, ASK, A, B], "continue_final_message": True})
    assert text.endswith("S\n\nQ<end_of_turn>\n<start_of_turn>model\nA\n\nB")


def test_what_cannot_be_adapted_is_reported(render):
    template = (
        "{% for m in messages %}{{ raise_exception('No system') if m.role == 'system' }}\n"
        "{{ raise_exception('No Q') if 'Q' in m.content }}{{ m.content }}{% endfor %}"
    )
    assert render(template, [ASK]).endswith("cannot render this request: line 2: No Q")
    assert render(template, [S, ASK]).endswith("No system; and once it is adapted: line 2: No Q")
    no_tools = "{{ raise_exception('No tools') if tools }}{{ messages }}"
    assert render(no_tools, {"messages": [ASK], "tools": [c.CLOCK]}).endswith("line 1: No tools")


def test_a_template_may_leave_out_history_by_design(render):
    assert render("{{ messages[-1].content }}", [S, ASK, A, say("user", "Last")]) == "Last"


def test_role_ids_take_several_system_messages(shared_data):
    path = shared_data / "vocab" / "ggml-vocab-baichuan.gguf"
    joined = [say("system", "S\n\nT"), ASK, A, say("user", "T\n\nQ")]
    assert prompt(path, [S, T, ASK, A, T, ASK])["tokens"] == prompt(path, joined)["tokens"]


def test_a_long_history_is_adapted(render):
    messages = [S, T, ASK]
    for i in range(2000):
        calls = [call("f", '{"a": "b', f"{i}a"), call("g", "{}", f"{i}b")]
        messages += [asks(*calls, content="A"), result("1", f"{i}a"), result("2", f"{i}b"), T]
    assert render(NEMO, messages).count("[TOOL_RESULTS]") == 4000


ROUND = [ASK, *[asks(call(), content="A"), result("R")] * 3, B]
ODDITIES = {
    "late system": [T],
    "neighbours": [ASK],
    "cut call": [ASK, asks(call(arguments='{"a": "cu')), result("R"), B],
    "orphan": [result("O", "gone")],
    "result apart": [ASK, asks(call()), ASK, result("P"), B],
    "quoted marker": [
        ASK,
        say("assistant", "<|"),
        ASK,
        say("assistant", "<|channel|>final<|message|>"),
    ],
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_one_oddity_amid_a_long_history_is_adapted_as_in_a_short_one(render, oddity):
    for template in (QWEN, GPT_OSS, GEMMA_2, "google-gemma-4-31B-it"):
        for before in (ROUND, [ASK, say("assistant", "<|"), *ROUND]):
            middle = [say("user", "Start"), B, *ODDITIES[oddity], say("user", "Stop"), B, ASK]
            long = render(template, [*before * 9, *middle, B, *ROUND * 9, ASK])
            [expected] = re.findall("Start.*Stop", render(template, [*before, *middle]), re.DOTALL)
            assert expected in long, template


def test_a_long_history_is_not_rendered_for_each_try(render):
    """A render takes over a third of the limit of steps, so a search would pass its own limit."""
    template = (
        "{% for _ in range(20 * messages | length) %}"
        "{% for _ in messages %}{% endfor %}{% endfor %}"
        "{% for m in messages %}{{ raise_exception('Role') if m.role in ('tool', 'system') }}"
        "{{ m.content }};{% endfor %}"
    )
    text = render(template, [S, T, *[*ROUND, T] * 80, ASK])
    assert text.count("Result of f:") == 240
