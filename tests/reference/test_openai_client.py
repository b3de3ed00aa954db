"""The official client against `snug serve` on a published model."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest
from support.published import GRANITE, SLOW
from support.serving import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 1024
# Short answers keep the test quick, and more of them end in `length`.
SCHEMA_TOKENS = 64 if os.environ.get("SNUG_SLOW_TESTS") == "1" else 16


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = [
    record(ok={"type": "boolean"}),
    record(age={"type": "integer", "minimum": 18, "maximum": 120}),
    record(name={"type": "string", "minLength": 2, "maxLength": 8}),
    record(mood={"enum": ["😀", "triste", None, 3]}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{2}$"}),
    record(x={"type": "number"}, y={"type": ["string", "null"]}),
    record(n={"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 3}),
    record(pet={"anyOf": [record(cat={"const": 1}), {"type": "boolean"}]}),
    record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 4},
]


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def chat(real_model):
    with serving(real_model(MODEL), "-c", CONTEXT, "-np", 16, "--alias", MODEL) as server:
        yield server.client().chat.completions


def test_it_answers_a_question(chat):
    answer = chat.create(
        model=MODEL, messages=user("What is the capital of France?"), temperature=0, max_tokens=40
    )
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"


def test_chunks_join_to_the_whole_answer_with_emoji_split_over_tokens(chat):
    faces = {"name": "faces", "schema": {"const": "🦩🫠👩‍🚀"}}
    for more in {}, {"response_format": {"type": "json_schema", "json_schema": faces}}:
        asked = {"messages": user("Repeat this: 🦩🫠👩‍🚀"), "seed": 1, "max_tokens": 32, **more}
        whole = chat.create(model=MODEL, logprobs=True, **asked).choices[0]
        chunks = chat.create(model=MODEL, stream=True, **asked)
        assert (
            "".join(each.choices[0].delta.content or "" for each in chunks) == whole.message.content
        )
    assert json.loads(whole.message.content) == faces["schema"]["const"]
    assert any(0x80 <= entry.bytes[0] < 0xC0 for entry in whole.logprobs.content)


def test_structured_output_fills_a_class(chat):
    class City(pydantic.BaseModel):
        name: str
        is_capital: bool

    messages = user("Describe Paris in JSON.")
    answer = chat.parse(model=MODEL, messages=messages, response_format=City, temperature=0)
    assert answer.choices[0].message.parsed.name == "Paris"


def test_sampled_answers_validate_or_end_in_length(chat):
    def is_complete(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        choice = chat.create(
            model=MODEL,
            messages=[{"role": "system", "content": "JSON"}, *user("Go")],
            response_format={"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
            temperature=random.Random(seed).uniform(0.7, 1.5),
            max_tokens=SCHEMA_TOKENS,
            seed=seed,
        ).choices[0]
        if choice.finish_reason != "length":
            jsonschema.validate(json.loads(choice.message.content), schema)
        return choice.finish_reason != "length"

    with ThreadPoolExecutor(24) as pool:
        assert sum(pool.map(is_complete, range(200))) >= 40


def test_errors_become_the_clients_exceptions(chat):
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)) as caught:
        chat.create(model=MODEL, messages=user("word " * CONTEXT))
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as caught:
        chat.create(model=MODEL, messages=user("Hi"), store=True)
    assert caught.value.param == "store"
    with pytest.raises(openai.NotFoundError):
        chat.create(model="another", messages=user("Hi"))


def test_a_tool_call_makes_a_round_trip(real_model, shared_data):
    # The model's own template has no tools, and it was not trained to choose them.
    template = shared_data / "templates/Qwen-Qwen2.5-7B-Instruct.jinja"
    parameters = record(city={"enum": ["Oslo", "Paris"]})
    tools = [{"type": "function", "function": {"name": "temperature", "parameters": parameters}}]
    asked = {"model": MODEL, "tools": tools, "temperature": 0, "max_tokens": 48}
    messages = user("What is the temperature in Paris?")
    with serving(real_model(MODEL), "-c", CONTEXT, "--chat-template-file", template) as server:
        chat = server.client().chat.completions
        forced = {"tool_choice": "required", "parallel_tool_calls": False}
        with chat.stream(messages=messages, **forced, **asked) as events:
            first = events.get_final_completion().choices[0]
        (call,) = first.message.tool_calls
        assert (first.finish_reason, call.function.name) == ("tool_calls", "temperature")
        jsonschema.validate(json.loads(call.function.arguments), parameters)
        result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
        second = chat.create(messages=[*messages, first.message, result], **asked)
    assert "23" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > 100


@SLOW
def test_a_model_trained_on_tools_chooses_to_call_them(real_model):
    function = {"name": "get_weather", "description": "Current weather of a city"}
    function["parameters"] = record(city={"type": "string"})
    tools = [{"type": "function", "function": function}]
    asked = {"model": GRANITE, "tools": tools, "temperature": 0, "max_tokens": 64}
    messages = user("What is the weather in Paris and in Oslo?")
    with serving(real_model(GRANITE), "-c", CONTEXT) as server:
        chat = server.client().chat.completions
        first = chat.create(messages=messages, **asked).choices[0].message
        cities = [json.loads(call.function.arguments)["city"] for call in first.tool_calls]
        assert cities == ["Paris", "Oslo"]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": f"{city} has {degrees} degrees"}
            for call, city, degrees in zip(first.tool_calls, cities, (23, 11), strict=True)
        ]
        second = chat.create(messages=[*messages, first, *results], **asked).choices[0].message
    assert "23" in second.content and "11" in second.content


def test_a_prediction_is_mostly_accepted_and_changes_nothing(real_model):
    asked = {"model": MODEL, "messages": user("Why is the sky blue?"), "max_tokens": 64}
    asked |= {"temperature": 0, "extra_body": {"cache_prompt": False}}
    with serving(real_model(MODEL), "-c", CONTEXT, "--draft-min", 4) as server:
        chat = server.client().chat.completions
        plain = chat.create(**asked).choices[0].message.content
        edited = plain.replace(" the ", " a ", 1)
        answer = chat.create(**asked, prediction={"type": "content", "content": edited})
    assert answer.choices[0].message.content == plain
    assert answer.usage.completion_tokens_details.accepted_prediction_tokens > 32
