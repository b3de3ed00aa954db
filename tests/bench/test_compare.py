"""bench/compare.py, against a stand-in for llama-bench whose speeds are known."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import cgroup
import compare
import pytest
from support import synthetic
from support.program import ROOT, SNUG

STAND_IN = """#!/bin/sh
case "$*" in
  --help) echo '  -fa, --flash-attn <0|1>  -rtr <0|1>  -gp <pp,tg>' ;;
  *"-gp 8,2"*) kill -KILL $$ ;;
  *"-fa 0 -rtr 1"*) printf '[\\n{"avg_ts": 40}]' ;;
  *) printf '[\\n{"avg_ts": 10}]' ;;
esac
"""


def test_the_peer_runs_at_its_best_flags(tmp_path):
    model = synthetic.write_gguf(tmp_path / "a<b.gguf", mix="Q8_0")
    peer = tmp_path / "llama-bench"
    peer.write_text(STAND_IN)
    peer.chmod(0o755)
    command = [sys.executable, ROOT / "bench/compare.py", model, "--peer", f"other={peer}"]
    command += ["--snug", SNUG, "--json", tmp_path / "out.json", "--svg", tmp_path / "out.svg"]
    sizes = "-p 4 -n 2 -d 8 -np 2 --rounds 3 --no-limits"
    subprocess.run(command + sizes.split(), check=True, capture_output=True)

    rows = {row["kind"]: row for row in json.loads((tmp_path / "out.json").read_text())["rows"]}
    engines = rows["decode"]["engines"]
    assert (engines["other"]["flags"], engines["other"]["median"]) == ("-fa 0 -rtr 1", 40)
    assert rows["decode"]["ratio"]["median"] == statistics.median(engines["snug"]["samples"]) / 40
    assert "-rtr 0" in rows["start"]["engines"]["other"]["flags"]
    assert rows["depth"]["engines"]["other"]["error"] == "killed"
    assert "llama-batched-bench is missing" in rows["sequences"]["engines"]["other"]["error"]
    labels = set(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())
    assert {"a<b", "40.0 t/s", "killed", f"{rows['prompt']['ratio']['median']:.2f}x"} <= labels


def test_ceilings_leave_out_the_embedding_table():
    tensors = [
        {"name": name, "type": "Q8_0", "shape": [10, 10], "bytes": 100}
        for name in ("token_embd.weight", "blk.0.ffn_up.weight", "output.weight")
    ]
    limits = {"bytes_per_second": 1000, "int8_operations_per_second": 400}
    assert compare.ceilings(tensors, limits) == {"decode": 5, "prompt": 2}


@pytest.mark.parametrize(
    ("memberships", "expected"),
    [
        ("4:memory:/box/a\n0::/b\n", (Path("/cg/memory/a"), 1)),
        ("0::/b\n", (Path("/cg/unified/b"), 2)),
    ],
)
def test_the_cap_nests_in_our_own_group(memberships, expected):
    mounts = (
        "30 1 0:1 / /cg/cpu rw - cgroup cgroup rw,cpu\n"
        "31 1 0:2 /box /cg/memory rw shared:5 - cgroup cgroup rw,memory\n"
        "32 1 0:3 / /cg/unified rw - cgroup2 cgroup2 rw\n"
    )
    assert cgroup.own_group(memberships, mounts) == expected
