"""bench/compare.py under a cap, against stand-ins for llama.cpp's programs."""

import json
import subprocess
import sys

from support.memory import MIB, capped, measures_memory
from support.program import ROOT, SNUG

REPACKING_BENCH = f"""#!{sys.executable}
import sys
print("-fa -ub" if "--help" in sys.argv else len(b"x" * (256 << 20)))
"""
COMPLETION = """#!/bin/sh
case "$*" in *--no-repack*) echo 'eval time = 1 ms / 2 runs ( 250.00 ms per token)' >&2 ;; esac
"""


@measures_memory
def test_a_peer_that_the_cap_kills_is_tried_without_repacking(model, tmp_path):
    with capped(64 * MIB):
        pass  # skips where there are no cgroups

    def compare_with(name, script):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
        command = [sys.executable, ROOT / "bench/compare.py", model, "--snug", SNUG]
        command += ["--peer", f"other={tmp_path}/llama-bench", "--json", tmp_path / "out.json"]
        sizes = "--cap 64M -n 2 --rounds 1 --no-limits"
        subprocess.run(command + sizes.split(), check=True, capture_output=True)
        return json.loads((tmp_path / "out.json").read_text())["rows"][0]["engines"]

    engines = compare_with("llama-bench", REPACKING_BENCH)
    assert engines["other"]["error"] == "killed" and engines["snug"]["median"] > 0
    peer = compare_with("llama-completion", COMPLETION)["other"]
    assert peer["median"] == 4 and "--repack 0" in peer["flags"]
