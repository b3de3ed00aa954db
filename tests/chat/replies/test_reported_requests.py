"""Requests of the kinds that users of other engines have reported, through the real server."""

import json
from pathlib import Path

import pytest
from support.reciter import in_distinct_pieces, write_reciter
from support.serving import CHAT, serving

ROWS = json.loads((Path(__file__).parent / "requests.json").read_text())


def summarise(messages):
    """Of one whole message, or of the deltas of one."""
    calls = []
    for call in (call for message in messages for call in message.get("tool_calls") or []):
        if "name" in call["function"]:
            calls.append([call["function"]["name"], ""])
        calls[-1][1] += call["function"].get("arguments", "")
    return {
        "content": "".join(message.get("content") or "" for message in messages),
        "reasoning": "".join(message.get("reasoning_content") or "" for message in messages),
        "calls": [[name, json.loads(arguments)] for name, arguments in calls],
    }


@pytest.mark.parametrize("piece_length", [3, 11])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["name"])
def test_the_client_gets_what_the_model_meant(shared_data, tmp_path, row, piece_length):
    expected = {"content": "", "calls": []} | row["expect"]
    template = (shared_data / "templates" / f"{row['template']}.jinja").read_text()
    recital = in_distinct_pieces(row.get("model_writes", "Done."), piece_length)
    model = write_reciter(tmp_path / "reciter.gguf", {"": recital}, template, context=8192)
    with serving(model, "-t", 1) as server:
        whole = server.post(CHAT, row["request"])
        streamed = server.post(CHAT, row["request"] | {"stream": True})
    status = expected.pop("status")
    assert (whole.status, streamed.status) == (status, status), whole.body
    choice, chunks = whole.json()["choices"][0], [c["choices"][0] for c in streamed.chunks()]
    answer = summarise([choice["message"]])
    assert answer == summarise([chunk["delta"] for chunk in chunks])
    if "model_writes" in row:
        assert {key: answer[key] for key in expected} == expected
    else:
        assert answer["reasoning"] + answer["content"] == "Done."
    reason = "tool_calls" if answer["calls"] else "stop"
    assert choice["finish_reason"] == chunks[-1]["finish_reason"] == reason
