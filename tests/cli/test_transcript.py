"""The transcript of `snug chat` stays whole, whatever the context holds."""

import json
import random
import stat

import pytest
from support.chatting import chat, saved, write_chat_model
from support.memory import MIB, assert_promise_kept

SMALL = ("-c", 160)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("transcript"))


def turns(count, padding=0):
    return [
        {"role": role, "content": f"{'é' * padding}{role} {number}?"}
        for number in range(count)
        for role in ("user", "assistant")
    ]


def turn(question, answer="Sure thing"):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write(path, messages, **members):
    document = {"format": "snug-chat", "version": 1, **members, "messages": messages}
    path.write_text(json.dumps(document))
    return path


def messages_of(path):
    return json.loads(path.read_text())["messages"]


def prompt_sizes(done):
    return [answer["prompt_tokens"] for answer in done.json()["answers"]]


def test_load_ask_and_save_in_a_small_context(model, tmp_path):
    path = write(tmp_path / "chat", turns(50))
    done = chat(model, f"/load {path}\nnew?\n/save {path}\n", *SMALL)
    assert messages_of(path) == turns(50) + turn("new?")
    assert "drops turns 1 to 48" in done.stderr and "saved 51 turns" in done.stderr


@pytest.mark.parametrize(
    ("count", "padding"), [(20000, 40), (1, 2 * MIB)], ids=["many messages", "long messages"]
)
def test_a_file_larger_than_the_budget(model, tmp_path, count, padding):
    messages = turns(count, padding) + turns(2)
    path = write(tmp_path / "chat", messages)
    lines = f"/load {path}\nnew?\n/save {path}\n"
    assert_promise_kept(chat(model, lines, *SMALL, "--json", env={"TMPDIR": tmp_path}))
    assert messages_of(path) == messages + turn("new?")
    assert list(tmp_path.iterdir()) == [path]


def test_a_long_chat_keeps_every_turn_and_its_reasoning(model, tmp_path):
    questions = [f"{number} {'a' * 200}!" for number in range(600)]
    lines = "\n".join([*questions, f"/save {tmp_path}/chat"])
    assert_promise_kept(chat(model, lines, "-c", 256, "--json"))
    messages = messages_of(tmp_path / "chat")
    assert [message["content"] for message in messages[::2]] == questions
    assert {message["reasoning_content"] for message in messages[1::2]} == {"Hmm"}


def test_undo_brings_dropped_turns_back_into_the_context(model, tmp_path):
    questions = [f"question number {number}?" for number in range(8)]
    lines = [*questions, *["/undo"] * 7, "/retry", questions[1], f"/save {tmp_path}/chat"]
    done = chat(model, "\n".join(lines), *SMALL, "--json")
    assert "drops turns" in done.stderr
    assert prompt_sizes(done)[-2:] == prompt_sizes(done)[:2]
    assert messages_of(tmp_path / "chat") == turn(questions[0]) + turn(questions[1])


def test_undo_and_retry_in_a_transcript_on_disk(model, tmp_path):
    path = write(tmp_path / "chat", turns(3000))
    undone = "/undo\n" * 2001
    chat(model, f"/load {path}\nnew?\n{undone}/retry\nlast?\n/save {path}\n", *SMALL)
    assert messages_of(path) == turns(999) + turn("user 999?") + turn("last?")


def test_members_that_chat_does_not_use_are_kept(model, tmp_path):
    messages = [{"role": "system", "content": "Be brief", "name": "rules"}, *turns(2)]
    messages[1] |= {"name": "Ann", "seen": {"role": "x", "content": [1.5, None, {"a": "}"}]}}
    messages[2] |= {"tool_calls": [], "refusal": None, "reasoning_content": 'a\n"\\' * 50}
    members = {"title": 'é "x", y', "temperature": 1e-7, "stop": ["a"], "o": {"messages": [{}]}}
    path = write(tmp_path / "chat", messages, **members, limit=float("inf"))
    path.write_text(path.read_text()[:-1] + ', "last": true\n}')
    before = json.loads(path.read_text())
    chat(model, f"/load {path}\nnew?\n/save {path}\n/clear\n/save {tmp_path}/new\n", *SMALL)
    assert json.loads(path.read_text()) == {**before, "messages": messages + turn("new?")}
    cleared = {"format": "snug-chat", "version": 1, "messages": messages[:1]}
    assert json.loads((tmp_path / "new").read_text()) == cleared


def test_any_text_comes_back_in_any_spelling(model, tmp_path):
    choose = random.Random(0)
    letters = 'a "\\/\n\0\x1f{}[],:NIEé世😀'
    messages = [
        {"role": role, "content": "".join(choose.choices(letters, k=choose.randrange(300)))}
        for role in ["user", "assistant"] * 100
    ]
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]:
        for escaped in [False, True]:
            text = json.dumps({"messages": messages}, ensure_ascii=escaped, indent=1)
            (tmp_path / "old").write_text(text, encoding, newline="\r\n")
            chat(model, f"/load {tmp_path}/old\n/save {tmp_path}/new\n", *SMALL)
            assert messages_of(tmp_path / "new") == messages


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ('"' + "a" * 200 + '\\x"', "not valid JSON"),
        ('"' + "a" * 200 + '\\u12g4"', "not valid JSON"),
        ('"' + "a" * 200 + '\n"', "not valid JSON"),
        ('"' + "a" * 200, "not valid JSON"),
        ("[" * 5000, "nested too deeply"),
        ("1" * 5000, "number that is too long"),
    ],
    ids=["escape", "digit", "line end", "open", "depth", "number"],
)
def test_a_damaged_file_is_neither_loaded_nor_replaced(model, tmp_path, value, message):
    path, text = tmp_path / "chat", f'{{"format": "snug-chat", "messages": [], "a": {value}}}'
    path.write_text(text)
    assert message in chat(model, f"/load {path}\n", *SMALL, status=2).stderr
    assert "so it stays" in chat(model, f"/save {path}\n", *SMALL, status=2).stderr
    assert path.read_text() == text


def test_a_refusal_names_the_line(model, tmp_path):
    (tmp_path / "chat").write_text('{"version": 1.0,\n"messages": [\n{"role": "user"}\n]}')
    said = chat(model, f"/load {tmp_path}/chat\n", *SMALL, status=2).stderr
    assert "lacks its role or its content (line 3)" in said


@pytest.mark.parametrize(
    "text",
    ['Our "snug-chat" notes', '{"format": "snug-chat", "version": 2, "messages": []}'],
)
def test_save_replaces_only_what_it_could_load(model, tmp_path, text):
    (tmp_path / "file").write_text(text)
    chat(model, f"/save {tmp_path}/file\n", *SMALL, status=2)
    assert (tmp_path / "file").read_text() == text


def test_save_follows_a_link_to_a_chat_in_utf16(model, tmp_path):
    path, link = write(tmp_path / "chat", turns(1)), tmp_path / "link"
    path.write_text(path.read_text(), "utf-16")
    link.symlink_to("chat")
    chat(model, f"/load {link}\nnew?\n/save {link}\n", *SMALL)
    assert link.is_symlink() and saved(path)[2:] == ["new?", "Sure thing"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("count", "message"), [(500, "cannot write"), (5000, "temporary file")], ids=["save", "load"]
)
def test_a_full_disk_leaves_the_saved_file_alone(model, tmp_path, count, message):
    path = write(tmp_path / "chat", turns(count))
    little_room = ["prlimit", "--fsize=20000"]
    lines = f"/load {path}\nnew?\n/save {path}\n"
    assert message in chat(model, lines, *SMALL, wrapper=little_room, status=1).stderr
    assert messages_of(path) == turns(count) and list(tmp_path.iterdir()) == [path]
