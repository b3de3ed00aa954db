"""What streaming reads, and disks that misbehave."""

import os
import shutil
import subprocess

import gguf
import pytest
from support.cli import start
from support.memory import KINDS, budget_between, faulty_disk, measures_memory, prompt, run

# A shell's counters take in those of the children that it has waited for.
COUNTING_READS = ["sh", "-c", '"$@" && grep rchar /proc/$$/io >&2', "sh"]


def bytes_read(model, *flags):
    result = run(model, *flags, wrapper=COUNTING_READS)
    return int(result.stderr.split()[-1]), result.json()


@measures_memory
@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("kind", KINDS)
def test_a_token_reads_what_the_plan_says(models, kind, share):
    flags = (*prompt(3), "-c", 128, "--draft", 0)
    flags += budget_between(models(kind), share, *flags)
    tokens = 24  # enough to drown the timing of the disk, which reads up to a pass at the start
    start_only, _ = bytes_read(models(kind), *flags, "-n", 1)
    total, report = bytes_read(models(kind), *flags, "-n", 1 + tokens)
    planned = pytest.approx(report["streamed_bytes_per_token"], rel=0.05)
    assert (total - start_only) / tokens == planned
    assert report["disk_read_bytes"] / (1 + tokens) == planned


def test_one_pass_over_the_disk_serves_a_whole_batch(model):
    flags = (*prompt(100), "-b", 100, "-n", 1)
    report = run(model, *flags, *budget_between(model, 0, *flags)).json()
    assert report["disk_read_bytes"] == pytest.approx(report["streamed_bytes_per_token"], rel=0.05)


@measures_memory
def test_no_tensor_has_to_fit(large_model):
    head = max(tensor.n_bytes for tensor in gguf.GGUFReader(large_model).tensors)
    flags = (*prompt(2), "-c", 64, "-n", 2)
    report = run(large_model, *flags, *budget_between(large_model, 0, *flags)).json()
    assert report["planned_peak_bytes"] < head and len(report["tokens"]) == 2


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("gguf", ["direct-opens"]), ("gguf", ["direct-reads", 4]), ("gptq", ["direct-opens"])],
)
def test_a_file_system_without_direct_reads(models, tmp_path, kind, fault):
    """A GGUF file is descriptor 3, and is opened again for direct reads as 4."""
    flags = (models(kind), *prompt(20), "-n", 4)
    run(*flags, "--logits", tmp_path / "resident")
    flags += budget_between(models(kind), 0.3, "-c", 512)
    report = run(*flags, "--logits", tmp_path / "streamed", wrapper=faulty_disk(*fault)).json()
    assert report["disk_read_bytes"] > 0
    assert (tmp_path / "streamed").read_bytes() == (tmp_path / "resident").read_bytes()


@pytest.mark.parametrize("share", [0, 0.3])
def test_a_read_error_while_streaming(model, share):
    head = gguf.GGUFReader(model).tensors[-1]
    wrapper = faulty_disk("reads-from", head.data_offset - 4096)
    flags = (*prompt(3), *budget_between(model, share))
    message = run(model, *flags, wrapper=wrapper, status=1).stderr
    assert f"cannot read {model}: Input/output error" in message


def test_a_read_error_while_mapping(model):
    message = run(model, *prompt(3), wrapper=faulty_disk("page-ins"), status=1).stderr
    assert f"cannot read {model}: Input/output error" in message


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))


@pytest.mark.parametrize(("damage", "words"), [(cut, "shrank"), (overwrite, "was changed")])
@pytest.mark.parametrize("share", [0, 0.5, 1], ids=["streamed", "partly", "mapped"])
def test_a_file_that_changes_while_in_use(model, tmp_path, share, damage, words):
    path = tmp_path / "copy.gguf"
    shutil.copy2(model, path)
    flags = (*prompt(3), "-c", 512)
    flags += budget_between(path, share, *flags)
    # The logits fill the pipe, so the run cannot end before the damage is done.
    with start(
        "run", path, *flags, "--ignore-eos", "--logits", "-", stdout=subprocess.PIPE
    ) as child:
        assert child.stdout.read(1)
        damage(path)
        message = child.communicate()[1].decode(errors="replace")
    assert child.returncode == 1 and f"{path} {words}" in message
