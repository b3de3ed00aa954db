import codecs

import pytest
from support.cli import BOS, EOS, byte_tokens, in_terminal
from support.program import SANITIZED, snug

TEXT = "naïve→🙂text"


def prompt_ids(model, *flags, stdin=None):
    return snug("run", model, "-n", 0, "--json", *flags, stdin=stdin).json()["prompt_token_ids"]


def test_every_source_gives_the_same_prompt(model, tmp_path):
    expected = byte_tokens(TEXT)
    (tmp_path / "prompt").write_text(TEXT + "\n", encoding="utf-8")
    assert prompt_ids(model, "-p", TEXT) == expected
    assert prompt_ids(model, "-f", tmp_path / "prompt") == expected
    assert prompt_ids(model, stdin=TEXT) == expected
    assert prompt_ids(model, "-f", "-", stdin=TEXT + "\r\n") == expected
    assert prompt_ids(model, "--tokens", ",".join(map(str, expected))) == expected
    assert prompt_ids(model, "--tokens", str(expected)) == expected


def test_only_a_files_last_line_end_is_dropped(model):
    assert prompt_ids(model, stdin="a\n\n") == byte_tokens("a\n")
    assert prompt_ids(model, "-p", "a\n") == byte_tokens("a\n")
    assert snug("tokenize", model, "--json", stdin="a\r\n").json()["tokens"] == byte_tokens("a\r\n")


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
    ],
)
def test_encodings(model, mark, encoding):
    result = snug("tokenize", model, "--json", stdin=mark + TEXT.encode(encoding)).json()
    assert result == {"tokens": byte_tokens(TEXT), "text": TEXT}


@pytest.mark.parametrize("damaged", [b"\xff\xfea\x00b", b"\xff\xfea\x00\x3d\xd8b\x00"])
def test_damaged_utf16_is_refused(model, damaged):
    assert "damaged at byte 4" in snug("tokenize", model, stdin=damaged, status=2).stderr


def test_json_keeps_long_text_with_every_kind_of_character(model):
    text = '"\\\x00\x1b\t🙂é' * 3000
    assert snug("tokenize", model, "--json", stdin=text).json()["text"] == text


def test_tokenize_flags_and_the_way_back(model):
    assert snug("tokenize", model, "-p", "a").stdout == "1,259,100\n"
    assert snug("tokenize", model, "-p", "a", "--no-bos").stdout == "259,100\n"
    assert snug("tokenize", model, "-p", "</s>", "--json").json()["tokens"] == [BOS, EOS]
    plain = snug("tokenize", model, "-p", "</s>", "--no-parse-special", "--json").json()
    assert plain["tokens"] == byte_tokens("</s>")
    assert snug("tokenize", model, "--tokens", "100,101").stdout == "ab"


def test_escapes_are_read_only_on_request(model):
    assert prompt_ids(model, "-p", r"a\n\\n\q") == byte_tokens(r"a\n\\n\q")
    assert prompt_ids(model, "-p", r"a\n\\n\q", "-e") == byte_tokens("a\n\\n\\q")


def test_an_endless_prompt_is_refused_within_the_budget(model):
    result = snug("run", model, "-f", "/dev/zero", "--mem", "32M", status=3)
    assert "more than 2.00 MiB" in result.stderr
    assert SANITIZED or result.peak_bytes < 32 << 20


def test_prompts_that_cannot_run(model):
    assert "empty" in snug("run", model, "-p", "", "--no-bos", status=2).stderr
    assert "vocabulary of 512" in snug("run", model, "--tokens", "1,512", status=2).stderr
    too_long = snug("run", model, "-p", "x" * 98, "-c", 64, status=3).stderr
    assert "100" in too_long and "64" in too_long


def test_a_terminal_is_not_waited_on(model):
    shown, status = in_terminal("run", model)
    assert status == 2
    assert "-p TEXT" in shown
