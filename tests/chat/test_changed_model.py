"""A chat goes on after its model's file is touched."""

import os
import subprocess

from support import synthetic
from support.cli import start
from support.program import snug


def test_a_touch_between_two_turns_changes_nothing(tmp_path):
    model = synthetic.write_gguf(tmp_path / "model.gguf", synthetic.TINY, "Q8_0")
    template = tmp_path / "chat.jinja"
    template.write_text("{% for message in messages %}{{ message.content }}.{% endfor %}")
    flags = model, "--chat-template-file", template, "--temp", 0, "-n", 8
    expected = snug("chat", *flags, stdin="One\nTwo\n").stdout
    with start("chat", *flags, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        chat.stdin.write(b"One\n")
        chat.stdin.flush()
        assert any(b"wrote 8" in line for line in chat.stderr)
        os.utime(model)
        said, notes = chat.communicate(b"Two\n")
    assert (chat.returncode, said.decode()) == (0, expected), notes
