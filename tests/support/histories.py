"""Untidy conversations as clients send them, and what jinja2 makes of them as they are."""

import json
import os
import re
from itertools import dropwhile
from pathlib import Path

from support.conversations import say
from support.jinja import reference
from support.program import ROOT

# SNUG_TEMPLATES names a folder of templates to try instead.
FOLDER = Path(os.environ.get("SNUG_TEMPLATES", ROOT.parent / "shared" / "data" / "templates"))
TEMPLATES = sorted(FOLDER.glob("*.jinja"))
WORD = re.compile(r"word\d+z")

PARAMETERS = [
    {"type": "string", "description": "Plain"},
    {"type": "string"},
    {"type": "string", "description": None},
    {"type": ["string", "null"]},
    {"type": ["string", "integer"]},
    {"type": "null"},
    {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    {"oneOf": [{"type": "integer"}, {"type": "string"}], "default": 1},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": {"type": ["integer", "null"]}},
    {"type": "object"},
    {"type": "object", "additionalProperties": False, "properties": {"k": {}}},
    {"$ref": "#"},
    {},
    True,
]


def odd_tool(rng, name):
    properties = {key: rng.choice(PARAMETERS) for key in "pq"}
    schema = {"type": "object", "properties": properties}
    described = rng.choice([{}, {"description": None}, *[{"description": "Does it"}] * 2])
    parameters = rng.choice(
        [None, {}, {"type": "object"}, {"properties": properties}, *[schema] * 4]
    )
    taken = {} if parameters is None else {"parameters": parameters}
    return {"type": "function", "function": {"name": name, **described, **taken}}


class Author:
    """Each text has a word of its own, followed by `suffix`."""

    def __init__(self, rng, suffix=""):
        self.rng, self.suffix, self.count = rng, suffix, 0
        self.id_form = rng.choice(["call{n:05}", "call_{n}", "call_{i}", "call0000{i}", "", None])

    def text(self):
        self.count += 1
        return f"word{self.count}z{self.suffix}"

    def content(self):
        if self.rng.random() < 0.15:
            return [{"type": "text", "text": self.text()} for _ in range(2)]
        return self.text()

    def arguments(self):
        whole = json.dumps({"p": self.text()})
        odd = [
            whole[:-1],
            whole[:-2],
            f"[{whole}]",
            self.text(),
            "",
            "{}",
            "null",
            {"p": self.text()},
        ]
        return self.rng.choice(odd) if self.rng.random() < 0.3 else whole

    def thought(self):
        return self.rng.choice([{}, {}, {"reasoning_content": "Hm."}, {"reasoning": "Hm."}])

    def calls_and_results(self):
        rng, calls, results = self.rng, [], []
        for index in range(rng.choice([1, 1, 2, 3])):
            function = {"name": rng.choice(["first", "second"]), "arguments": self.arguments()}
            calls.append({"type": "function", "function": function})
            results.append(say("tool", rng.choice([self.content()] * 5 + [{"v": self.text()}, ""])))
            if self.id_form is not None:
                calls[-1]["id"] = self.id_form.format(n=self.count, i=index)
                results[-1]["tool_call_id"] = calls[-1]["id"]
        if self.id_form:
            rng.shuffle(results)
        content = rng.choice([None, None, "", "\n", self.text()])
        asking = say("assistant", content, tool_calls=calls, **self.thought())
        between = [say("user", self.text())] * (rng.random() < 0.05)
        return [asking, *between, *results[rng.random() < 0.1 :]]

    def step(self):
        rng = self.rng
        kind = rng.choices(
            ["user", "assistant", "calls", "system", "developer", "empty", "orphan"],
            [8, 5, 7, 3, 1, 1, 0.5],
        )[0]
        if kind == "calls":
            return self.calls_and_results()
        if kind == "empty":
            return [say("assistant", rng.choice([None, ""]), **self.thought())]
        if kind == "orphan":
            return [say("tool", self.text(), tool_call_id="call_gone")]
        return [say(kind, self.content(), **(self.thought() if kind == "assistant" else {}))]

    def request(self):
        rng = self.rng
        messages = [say("system", self.text()) for _ in range(rng.choice([0, 0, 1, 1, 2]))]
        messages += [say("user", self.content())] * (rng.random() < 0.85)
        for _ in range(rng.randrange(1, 5)):
            messages += self.step()
        tools = [odd_tool(rng, name) for name in ("first", "second")]
        return {"messages": messages, **({"tools": tools} if rng.random() < 0.7 else {})}


def words(item):
    return set(WORD.findall(item if isinstance(item, str) else json.dumps(item)))


def wanted_words(request, template_name):
    """Calls and the text beside them are the template's to drop. Mistral's shows the system message
    only in a question that ends the conversation."""
    messages = request["messages"]
    if "Mistral" in template_name and messages[-1]["role"] in ("assistant", "tool"):
        messages = list(dropwhile(lambda m: m["role"] in ("system", "developer"), messages))
    return words([message["content"] for message in messages if not message.get("tool_calls")])


def as_transformers(message, source):
    """What `transformers serve` hands to a template."""
    made = {key: item for key, item in message.items() if item is not None}
    if isinstance(made.get("content"), list):
        made["content"] = "".join(part["text"] for part in made["content"])
    if made["role"] == "developer" and not re.search("['\"]developer['\"]", source):
        made["role"] = "system"
    if thought := made.get("reasoning_content") or made.get("reasoning"):
        made |= {"reasoning_content": thought, "thinking": thought}
    if "tool_calls" not in made:
        return {"content": ""} | made
    calls = [call | {"function": with_object(call["function"])} for call in made["tool_calls"]]
    return made | {"tool_calls": calls}


def with_object(function):
    try:
        parsed = json.loads(function["arguments"] or "{}")
    except (TypeError, ValueError):
        return function
    return function | {"arguments": parsed} if isinstance(parsed, dict) else function


def unadapted(source, request):
    """None where the template refuses."""
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    messages = [as_transformers(message, source) for message in request["messages"]]
    tools = request.get("tools")
    return reference(source, variables | {"messages": messages, "tools": tools, "documents": None})
