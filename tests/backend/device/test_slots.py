"""A back end may write behind a result, into room that it asks for."""

import json

import numpy as np
import pytest
from support import tiny_families
from support.devices import MIB, PROMPT, needs_module, run, shim
from support.program import logits, snug

pytestmark = needs_module

ON_CARD = ("--device", "Card0", "-c", 600)
LONG_PROMPT = PROMPT * 8  # attention reads more cells as it goes


@pytest.mark.parametrize("batch", [1, 16, 512])
@pytest.mark.parametrize("kinds", [("f16", "f16"), ("q8_0", "q8_0"), ("f16", "q4_0")])
@pytest.mark.parametrize("fault", ["CUDA's copies", "SYCL's copies"])
def test_copies_behind_flash_attention_change_no_bit(model, fault, kinds, batch):
    flags = (*ON_CARD, "-t", 1, "-b", batch, "-ctk", kinds[0], "-ctv", kinds[1])
    ours, _ = logits(model, LONG_PROMPT, *flags, n=3, env=shim(fault=fault))
    assert np.array_equal(ours, logits(model, LONG_PROMPT, *flags, n=3, env=shim())[0])


@pytest.mark.parametrize("family", ["gemma4", "gpt-oss", "qwen35"])
def test_also_with_windows_sinks_and_borrowed_caches(tmp_path, family):
    path = tiny_families.write(tmp_path / "tiny.gguf", family)
    flags = (*ON_CARD, "-t", 1, "-b", 16, "-ctk", "q8_0", "-ctv", "q8_0")
    ours, _ = logits(path, PROMPT, *flags, n=3, env=shim(fault="CUDA's copies"))
    assert np.array_equal(ours, logits(path, PROMPT, *flags, n=3, env=shim())[0])


def test_the_copies_are_planned_once_and_recorded(model, tmp_path):
    flags = ("--device", "Card0", "-c", 4096, "-b", 16, "-ctk", "q8_0", "-ctv", "q8_0")
    copying = shim(fault="CUDA's copies")
    (plain,) = run(model, *flags, env=shim()).json()["devices"]
    (ours,) = run(model, *flags, env=copying).json()["devices"]
    assert ours["allocated_bytes"] == ours["planned_bytes"] - ours["headroom_bytes"]
    assert ours["scratch_bytes"] > plain["scratch_bytes"]
    assert ours["headroom_bytes"] < plain["headroom_bytes"]
    record = tmp_path / "record.json"
    record.write_text(snug("devices", "--record", env=copying).stdout)
    assert json.loads(record.read_text())["devices"][0]["flash_copy_types"] == ["Q4_0", "Q8_0"]
    replayed = snug("plan", model, *flags, "--device-record", record, "--json").json()
    assert replayed["devices"][0]["planned_bytes"] == ours["planned_bytes"]


@pytest.mark.parametrize("op", ["MUL_MAT", "MUL_MAT_ID", "ARGSORT", "RMS_NORM", "ADD_ID"])
@pytest.mark.parametrize("room", [4096, MIB // 8])
def test_room_that_was_not_planned_is_found_or_refused(tmp_path, op, room):
    path = tiny_families.write(tmp_path / "tiny.gguf", "gpt-oss")
    flags = (*ON_CARD, "-ngl", "all", "-t", 1, "-b", 16, "--logits")
    run(path, *flags, tmp_path / "right", env=shim())
    result = run(path, *flags, tmp_path / "ours", env=shim(greedy=op, room=room), status=None)
    if result.status == 0:
        assert (tmp_path / "ours").read_bytes() == (tmp_path / "right").read_bytes()
    else:
        assert result.status == 1 and "more than its answers promised" in result.stderr


def test_a_record_of_a_later_version_is_refused(model, tmp_path):
    record = json.loads(snug("devices", "--record", env=shim()).stdout)
    assert record["version"] == 1
    (tmp_path / "record.json").write_text(json.dumps(record | {"version": 2}))
    result = snug("plan", model, "--device-record", tmp_path / "record.json", status=2)
    assert "a later release wrote it" in result.stderr
