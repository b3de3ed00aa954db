import pytest
from support import synthetic
from support.reciter import END, spelled_in_bytes, write_reciter
from support.serving import serving

# `cue` ends the prompt, and so picks what the scripted model says.
TEMPLATE = """\
{% if tools %}<tools>{{ tools | tojson }}</tools>
Call as <tool_call>
{"name": NAME, "arguments": ARGUMENTS}
</tool_call>{% endif %}
{% for message in messages %}[{{ message.role }}]
{{ (message.content or '').split('</think>')[-1] }}
{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}
{% endfor %}{# <think> #}[assistant]{{ cue }}"""

RECITALS = {
    "1": ["Hi ", *spelled_in_bytes("😀"), ' "a\\b"\n\u2028', "ST", "OP", "!!", END],
    "2": ["<think>", "Let me ", "see.", "</think>", "It is ", "four.", END],
    "3": [
        "<tool_call>",
        '\n{"name": "weather", "arguments": {"city": ',
        '"Oslo"',
        "}}\n</tool_call>\n<tool_call>",
        '\n{"name": "weather", "arguments": {"city": "',
        'Lima"}}\n',
        "</tool_call>",
        END,
    ],
    "4": [" then ", "see."],
}


@pytest.fixture(scope="session")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("server") / "chat.jinja"
    path.write_text(TEMPLATE)
    return "--chat-template-file", path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Random weights, and a context that takes far longer to fill than any test."""
    shape = synthetic.Shape(layers=1, width=64, ffn=64, heads=2, kv_heads=1, context=1 << 17)
    return synthetic.write_gguf(tmp_path_factory.mktemp("server") / "tiny.gguf", shape, "Q8_0")


@pytest.fixture(scope="session")
def server(model, template):
    with serving(model, "-c", 512, "-t", 1, *template) as running:
        yield running


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    path = write_reciter(tmp_path_factory.mktemp("server") / "a.gguf", RECITALS, TEMPLATE, 1024)
    with serving(path, "-t", 1) as running:
        yield running
