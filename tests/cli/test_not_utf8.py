"""Bytes that are not UTF-8 could be in any encoding, so they are refused with their place."""

import pytest
from support import relu_models
from support.chatting import chat, write_chat_model
from support.program import snug

TEXT = "naïve?\nà".encode() + " café?".encode("cp1252")
PLACE = "line 2 has the byte 0xe9 at column 6"


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("encodings"))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "text").write_bytes(TEXT)
    return tmp_path / "text"


def assert_refused(*arguments, place=PLACE, status=2, **options):
    done = snug(*arguments, status=status, **options)
    assert place in done.stderr and "iconv" in done.stderr
    return done


@pytest.mark.parametrize("command", ["run", "plan", "tokenize", "perplexity", "sparsify"])
def test_a_prompt(model, path, command):
    assert str(path) in assert_refused(command, model, "-f", path).stderr
    assert_refused(command, model, "-f", "-", stdin=b"\xef\xbb\xbf" + TEXT)
    assert assert_refused(command, model, "-p", TEXT).stdout == ""


@pytest.mark.parametrize("flag", ["-p", "-sys", "--stop", "-f", "-sysf", "--chat-template-file"])
def test_the_flags_of_chat(chat_model, path, flag):
    assert_refused("chat", chat_model, flag, TEXT if flag in ("-p", "-sys", "--stop") else path)


def test_the_lines_of_chat(chat_model):
    assert assert_refused("chat", chat_model, "--temp", 0, stdin=TEXT).stdout == "Sure thing\n"
    assert_refused("chat", chat_model, "-st", stdin=TEXT)
    assert_refused("chat", chat_model, stdin=b"\n/system\xe9", place="line 2 has the byte 0xe9")
    for letter in "þÿ":  # each is half of a byte order mark
        place = f"line 1 has the byte {ord(letter):#x} at column 1"
        assert_refused("chat", chat_model, stdin=f"{letter}ú?\n".encode("cp1252"), place=place)


def test_a_character_may_straddle_two_reads(chat_model, tmp_path):
    for shift in range(4):
        (tmp_path / "t").write_text(f"{{#{' ' * shift}{'😀' * 20000}#}}?")
        lines = "\n" * (4093 + shift) + "😀"
        assert chat(chat_model, lines, "--chat-template-file", tmp_path / "t").stdout != ""


def test_json_files(chat_model, path):
    path.write_bytes(b'{"messages": [{"role": "user",\n"content": "caf\xe9"}]}')
    place = "line 2 has the byte 0xe9 at column 16"
    assert_refused("tokenize", chat_model, "--chat", path, place=place)
    assert_refused("chat", chat_model, stdin=f"/load {path}\n", place=place)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json"])
def test_the_text_files_of_a_checkpoint(tmp_path, name):
    folder = relu_models.write(tmp_path / "model", "llama")
    (folder / name).write_bytes(b"\n" * 70000 + b'{"chat_template": "\xe9"}')
    assert_refused("chat", folder, "-p", "a", place="line 70001 has the byte 0xe9", status=4)
