"""Seeds for templates, schemas, requests and replies, and the models that they are tried on."""

import random

from chat.replies.test_reply_styles import EDIT, SIMPLE, STYLES, WRITTEN
from fuzz.bundles import bundle, compact
from jinja.test_jinja import OPERANDS, STATEMENTS, SUFFIXES, VARIABLES, random_expression
from support import conversations, replies, schemas
from support.program import ROOT

PLAIN_TEMPLATE = (
    "{{ tools|tojson if tools }}{% for m in messages %}<|start|>{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments|tojson }}{% endfor %}"
    "<|end|>{% endfor %}"
)
REAL_TEMPLATES = [
    path.read_text() for path in sorted((ROOT.parent / "shared/data/templates").glob("*.jinja"))
]
TEMPLATES = [f"{PLAIN_TEMPLATE}{{# {style} #}}" for style in STYLES] + REAL_TEMPLATES
TEMPLATE_VARIABLES = VARIABLES | {
    "messages": conversations.HISTORIES[-1],
    "tools": [conversations.WEATHER],
    "bos_token": "<s>",
    "eos_token": "</s>",
}
SAMPLING = {"stop": ["a"], "logit_bias": {"5": 1}, "seed": 1, "top_k": 4, "temperature": 0.5}
STREAMING = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 9, "n": 1}


def models(folder):
    files = {path.name: path.read_bytes() for path in replies.write_vocabulary(folder).iterdir()}
    return [bundle(files | {"chat_template.jinja": template}) for template in TEMPLATES]


def jinja(_):
    rng = random.Random(0)
    expressions = [f"({rng.choice(OPERANDS[:11])}){end}" for end in SUFFIXES for _ in range(2)]
    expressions += [random_expression(rng, 2) for _ in range(100)]
    for template in [*STATEMENTS, *REAL_TEMPLATES, *(f"{{{{ {e} }}}}" for e in expressions)]:
        yield template.encode()


def schema(_):
    rng = random.Random(0)
    yield from (compact(case[0]) for case in schemas.CASES if len(compact(case[0])) < 4000)
    yield from (compact(schemas.random_schema(rng)) for _ in range(60))


def request(_):
    question = {"messages": [conversations.say("user", [{"type": "text", "text": "<|end|>"}])]}
    bodies = [
        *map(conversations.as_openai, conversations.requests()),
        question | SAMPLING | {"logprobs": True, "top_logprobs": 2},
        question | STREAMING | replies.formatted(EDIT),
        question | SIMPLE | {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        {"messages": conversations.HISTORIES[1][:2], "continue_final_message": True},
        {"prompt": "Hi", "logprobs": 1} | SAMPLING,
        {"prompt": [[1, 2]]} | STREAMING,
    ]
    for i, body in enumerate(bodies * 2):
        yield bytes([i % len(TEMPLATES)]) + compact(body)


def reply(_):
    edit = {"tools": [replies.tool("f", EDIT | {"required": []})]}
    bodies = [SIMPLE, SIMPLE | {"tool_choice": "required"}, edit, replies.formatted(True), {}]
    for style, call in WRITTEN:
        for body in bodies:
            for prompt, start in ("", ""), ("", "Hi \xe9"), ("<think>\n", "Hm</think>\n"):
                texts = [compact(body), prompt.encode(), (start + call).encode()]
                yield bytes([STYLES.index(style)]) + b"\0".join(texts)
