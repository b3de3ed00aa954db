"""The files that people end up with, and the ones that should simply work."""

import json
import shutil

import pytest
from support import synthetic, vocabularies
from support.program import snug
from support.serving import serving

TEMPLATE = "{% for m in messages %}\n[{{ m.content }}]\n{% endfor %}\n"
PROMPT = ("-p", "Hi", "-n", 4, "--temp", 0)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "a" * 64 + "\nsize 9\n"
IMPOSTORS = [
    (POINTER.encode(), "Git LFS pointer; run `git lfs pull`"),
    (POINTER.encode("utf-16"), "Git LFS pointer"),
    (b"\n<!DOCTYPE html>\n<html>{{ title }}</html>", "HTML page; download the file itself"),
    (b"Entry not found", "message (Entry not found); check the address"),
    (b'{"error":"Invalid credentials"}', "Invalid credentials"),
    (None, "link to a file that is missing"),
]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A checkpoint with every kind of text file."""
    tokenizer = vocabularies.style("gpt-2")
    shape = synthetic.Shape(1, 64, 64, 2, 2, tokenizer.get_vocab_size(), 256)
    folder = synthetic.write_folder(tmp_path_factory.mktemp("whole") / "model", shape)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{\n "add_bos_token": false\n}\n')
    (folder / "generation_config.json").write_text('{\n "eos_token_id": 2\n}\n')
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "mön modèle [1] 100%s")


def refusal(path):
    return snug("chat", path, *PROMPT, "-st", status=4).stderr


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ],
)
def test_what_stands_in_for_a_file_is_named(copy, name):
    for content, cause in IMPOSTORS:
        (copy / name).unlink()
        if content is None:
            (copy / name).symlink_to("absent")
        else:
            (copy / name).write_bytes(content)
        message = refusal(copy)
        assert f"{copy / name} " in message and cause in message


def test_a_page_for_an_index(copy):
    (copy / "model.safetensors").unlink()
    (copy / "model.safetensors.index.json").write_text("<html></html>")
    assert "index.json is an HTML page" in refusal(copy)


@pytest.mark.parametrize(
    ("ending", "cause"),
    [(".part", "unfinished"), (".crdownload", "unfinished"), ("?download=true", "rename")],
)
def test_what_a_download_leaves_in_a_folder(copy, ending, cause):
    (copy / "model.safetensors").rename(copy / f"model.safetensors{ending}")
    assert cause in refusal(copy)


def test_a_download_that_has_its_full_size_already(model, tmp_path):
    whole, path = model.read_bytes(), tmp_path / "a.gguf"
    path.write_bytes(whole[:-5000].ljust(len(whole), b"\0"))  # as a padded vocabulary ends
    assert "warning" not in snug("run", path, *PROMPT).stderr
    (tmp_path / "a.gguf.aria2").touch()
    assert "resume it with aria2c" in refusal(path)


def test_dangling_links(tmp_path):
    (tmp_path / "models").symlink_to("absent")
    assert "models is a link to a file that is missing" in refusal(tmp_path / "models")
    assert "models is a link to a folder that is missing" in refusal(tmp_path / "models/a.gguf")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_saved_on_windows_under_an_odd_path(whole, copy, tmp_path, encoding):
    def outcomes(folder, encoding, line_end):
        def save(name, text):
            (tmp_path / name).write_text(text, encoding, newline=line_end)
            return tmp_path / name

        body = {"messages": [{"role": "user", "content": "déjà vu 😀"}]}
        request = save("requête 1.json", json.dumps(body, indent=1, ensure_ascii=False))
        template = ("--chat-template-file", save("gabarit é.jinja", "é\n" + TEMPLATE))
        system = ("-sysf", save("système 1.txt", "Sois bref, café.\n"))
        prompt = ("-f", save("idée 1.txt", "déjà vu 😀\n"))
        return [
            snug("tokenize", folder, "--chat", request).stdout,
            snug("tokenize", folder, "--chat", request, *template).stdout,
            snug("chat", folder, *PROMPT, *system, "-st", "--json").json()["answers"],
            snug("run", folder, *prompt, "-n", 0, "--json").json()["prompt_token_ids"],
        ]

    for path in [*copy.glob("*.json"), *copy.glob("*.jinja")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert outcomes(copy, encoding, "\r\n") == outcomes(whole, "utf-8", "\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_messages_and_requests_from_windows(whole, encoding):
    def windows(text):
        return ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)

    def answers(typed):
        return snug("chat", whole, "-n", 4, "--temp", 0, "--json", stdin=typed).json()["answers"]

    typed = "déjà \u010a 😀\nencore\n"
    assert len(answers(typed)) == 2 and answers(windows(typed)) == answers(typed)

    body = json.dumps({"prompt": typed, "temperature": 0}, indent=1, ensure_ascii=False)
    with serving(whole) as server:
        clean, odd = (
            server.post("/v1/completions", sent).json() for sent in (body.encode(), windows(body))
        )
    assert odd["choices"] == clean["choices"]
