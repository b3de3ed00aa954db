"""bench/survey.py, against stand-ins for llama.cpp's programs whose speeds are known."""

import json
import statistics
import subprocess
import sys
from xml.etree import ElementTree

import chart
import pytest
from support.program import ROOT, SNUG

# Repacking suits decoding and not prompts, and neither program loads TQ2_0.
FAST = """#!/bin/sh
case "$*" in
  --help) echo '  -rtr <0|1>' ;;
  *TQ2_0*) echo 'unknown type' >&2; exit 1 ;;
  *"-rtr 1"*) printf '[\\n{"avg_ts": 1e9}, {"avg_ts": 4}]' ;;
  *) printf '[\\n{"avg_ts": 2e9}, {"avg_ts": 3}]' ;;
esac
"""
SLOW = """#!/bin/sh
case "$*" in *TQ2_0*) exit 1 ;; esac
echo "$*" >> "$0.log"
printf '[\\n{"avg_ts": 1}]'
"""
BATCHED = """#!/bin/sh
printf '| B | S_PP t/s | S_TG t/s |\\n|---|---|---|\\n'
for count in 1 2 8; do echo "| $count | 700 | ${count}0 |"; done
"""


def survey(folder, flags):
    programs = {"llama-bench": FAST, "slow": SLOW, "llama-batched-bench": BATCHED}
    for name, text in programs.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    command = [sys.executable, ROOT / "bench/survey.py", "--snug", SNUG, "--shape", "tiny"]
    command += ["--peer", f"fast={folder}/llama-bench", "--peer", f"slow={folder}/slow"]
    command += ["--json", folder / "out.json", "--folder", folder / "models", "--no-limits"]
    command += f"-t 1 -p 4 -n 2 {flags}".split()
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    rows = json.loads((folder / "out.json").read_text())["rows"]
    return {(row["model"], row["work"]): row for row in rows}, printed


def test_each_row_meets_the_fastest_peer_at_its_best_flags(tmp_path):
    rows, printed = survey(tmp_path, "--group types --type IQ2_S,TQ2* --rounds 3")
    prompt, decode = rows["tiny-IQ2_S", "Prompt of 4"], rows["tiny-IQ2_S", "Decode"]
    assert (prompt["engines"]["fast"]["flags"], prompt["target"]) == ("-rtr 0", 1.5)
    assert decode["engines"]["fast"]["samples"] == [4, 4, 4]
    assert decode["ratio"]["median"] == statistics.median(decode["engines"]["snug"]["samples"]) / 4
    assert (tmp_path / "slow.log").read_text().count("IQ2_S") == 1
    assert "unknown type" in rows["tiny-TQ2_0", "Decode"]["skipped"]["fast"]["error"]
    listed = printed.partition("Worst first")[2].splitlines()[1:]
    assert "Prompt" in listed[0] and "not run by fast, slow" in listed[-1]
    assert not list((tmp_path / "models").iterdir())

    drawing = [sys.executable, ROOT / "bench/chart.py", tmp_path / "a.svg", tmp_path / "out.json"]
    subprocess.run([*drawing, "--only", "TQ2_0 Decode", "--losses"], check=True)
    shapes = list(ElementTree.parse(tmp_path / "a.svg").getroot())
    assert [shape.text for shape in shapes if shape.get("fill") == chart.LOSS_COLOUR] == ["0.00x"]
    assert [shape.text for shape in shapes].count("Decode") == 1


def test_sequences_run_and_the_server_meet_the_batched_peer(tmp_path):
    flags = "--group sequences,serve,depth -np 1,2 -d 40 --cache q8_0 --rounds 1"
    rows = {work: row for (_, work), row in survey(tmp_path, flags)[0].items()}
    theirs = {work: row["engines"]["fast"]["median"] for work, row in rows.items()}
    assert (theirs["2 sequences"], theirs["serve: 8 clients"]) == (20, 80)
    assert (theirs["run: prompt of 40, q8_0"], theirs["run: decode at 40, q8_0"]) == (700, 10)
    ours = {work: row["engines"]["snug"]["median"] for work, row in rows.items()}
    gain = ours["2 sequences"] / ours["1 sequence"]
    assert rows["2 sequences"]["times_one_row"] == pytest.approx(2 / gain)
    assert rows["2 sequences"]["share_of_prompt"] == ours["2 sequences"] / ours["Prompt of 4"]
