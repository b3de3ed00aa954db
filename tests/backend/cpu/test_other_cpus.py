"""On emulated CPUs, the program picks kernels that they have and gives the same answers."""

import json
import os
import platform
import shutil
import subprocess

import numpy as np
import pytest
from support import synthetic
from support.program import SANITIZED, SNUG, logits

PROMPT = list(range(3, 23))


def emulated_program(architecture):
    if not shutil.which(f"qemu-{architecture}"):
        pytest.skip(f"qemu-{architecture} is not installed")
    if architecture == platform.machine() and not SANITIZED:
        return SNUG
    if architecture != "aarch64" or "SNUG_ARM_PROGRAM" not in os.environ:
        pytest.skip(f"there is no plain build for {architecture}; tests/cross/neon.sh makes Arm's")
    return os.environ["SNUG_ARM_PROGRAM"]


def emulate(architecture, cpu, model):
    """The kernels that this CPU gets, and the logits after PROMPT."""
    emulator = [f"qemu-{architecture}", "-cpu", cpu, emulated_program(architecture)]

    def run(*arguments):
        done = subprocess.run([*emulator, *arguments, "--json"], capture_output=True, check=True)
        return json.loads(done.stdout)

    path = model.with_name("logits")
    run("run", model, "--tokens", ",".join(map(str, PROMPT)), "-n", "1", "--logits", path)
    return run("devices")["kernels"], np.fromfile(path, "<f4")


@pytest.mark.parametrize("mix", ["Q4_K_M", "BF16"])
@pytest.mark.parametrize(
    ("architecture", "cpu", "kernels"),
    [
        ("x86_64", "qemu64", "scalar"),
        ("x86_64", "SandyBridge", "scalar"),
        ("aarch64", "cortex-a72", "scalar"),
        ("aarch64", "neoverse-n1", "neon"),
    ],
)
def test_another_cpu_gives_the_same_logits(tmp_path, architecture, cpu, kernels, mix):
    model = synthetic.write_gguf(tmp_path / "model.gguf", mix=mix)
    chosen, theirs = emulate(architecture, cpu, model)
    assert chosen == kernels
    expected = logits(model, PROMPT)[0][0]
    error = theirs - expected
    # Rounding activations to 8 bits turns a difference in the last bit into a whole step.
    tolerance = 1e-3 if mix == "BF16" else 2e-2
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q8_0"])
def test_a_cpu_with_i8mm_gets_that_set_and_the_bits_of_neon(tmp_path, mix):
    model = synthetic.write_gguf(tmp_path / "model.gguf", mix=mix)
    chosen, theirs = emulate("aarch64", "max,sve=off", model)
    assert chosen == "i8mm"
    assert theirs.tobytes() == emulate("aarch64", "neoverse-n1", model)[1].tobytes()
