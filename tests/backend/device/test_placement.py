"""Plans for machines that we do not have, replayed from their devices' answers."""

import re

import pytest
from support import synthetic
from support.devices import ABILITIES, GIB, MIB, card, host_expert_layers, npu, write_record
from support.program import snug

PARTS = ["weight_bytes", "cache_bytes", "scratch_bytes", "mask_bytes", "headroom_bytes"]
# Of Llama 3 8B: the values in a layer's matrices, and in a token's keys and values for one layer.
LAYER_VALUES = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336
CACHE_VALUES = 2 * 1024
OUTPUT_VALUES = 4096 * 128256


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hollow")

    def write(mix="F16", shape="8b"):
        path = folder / f"{shape}-{mix}.gguf"
        if not path.exists():
            synthetic.write_gguf(path, synthetic.SHAPES[shape], mix, hollow=True)
        return path

    return write


@pytest.fixture
def replay(tmp_path):
    def plan(model, devices, *flags, status=0, mem="64G"):
        record = write_record(tmp_path / "devices.json", devices)
        arguments = ["--device-record", record, "--mem", mem, "--json", *flags]
        report = snug("plan", model, *arguments, status=status).json()
        for device in report.get("devices", []):
            assert device["planned_bytes"] == sum(device[part] for part in PARTS)
            assert status != 0 or device["planned_bytes"] <= device["budget_bytes"]
        return report

    return plan


def layers(plan):
    return [device["layers"] for device in plan["devices"]]


def layer_bytes(plan):
    return 2 * (LAYER_VALUES + CACHE_VALUES * plan["context"]) + 2 * 4096 * 4 + 2 * 256


def test_a_budget_below_the_cards_memory_is_filled_and_kept(llama, replay):
    plan = replay(llama(), [card(24 * GIB)], "--vram-budget", 12)
    (device,) = plan["devices"]
    assert device["budget_bytes"] == 12 * GIB and 20 < device["layers"] < 32
    assert device["budget_bytes"] - device["planned_bytes"] < layer_bytes(plan)
    held = device["weight_bytes"] + device["cache_bytes"]
    assert held == device["layers"] * layer_bytes(plan) + 2 * OUTPUT_VALUES + 4096 * 4
    assert device["mask_bytes"] >= 2 * plan["context"] * plan["batch"]
    assert device["headroom_bytes"] >= 640 * MIB

    left = 32 - device["layers"]
    assert device["first_layer"] == left and f"{left} layers stay on" in plan["device_note"]
    assert plan["weight_bytes"] == pytest.approx(left * 2 * LAYER_VALUES, rel=0.01)
    assert plan["cache_bytes"] == pytest.approx(left * 2 * CACHE_VALUES * plan["context"], rel=0.01)


def test_a_card_with_room_takes_everything_and_then_a_longer_context(llama, replay):
    plan = replay(llama(), [card(24 * GIB)])
    (device,) = plan["devices"]
    assert device["layers"] == 32 and device["has_output"] and plan["device_note"] is None
    assert 32768 < plan["context"] < 131072 and plan["batch"] == 512
    assert device["budget_bytes"] - device["planned_bytes"] < 64 * MIB
    assert plan["weight_bytes"] < 2 * MIB and plan["cache_bytes"] == 0
    assert 1152 * MIB < plan["device_host_bytes"] < plan["peak_bytes"] < 1.3 * GIB


@pytest.mark.parametrize("sizes", [(12, 8), (8, 12)])
def test_unequal_cards_are_filled_by_their_memory(llama, replay, sizes):
    cards = [card(size * GIB) for size in sizes]
    plan = replay(llama(), cards, "-c", 4096)
    first, second = plan["devices"]
    assert sum(layers(plan)) == 32 and second["has_output"]
    assert (first["first_layer"], second["first_layer"]) == (0, first["layers"])
    shares = [device["planned_bytes"] / device["budget_bytes"] for device in plan["devices"]]
    assert shares[0] == pytest.approx(shares[1], abs=0.06)

    crowded = replay(llama("Q4_K_M", "70b"), cards)
    assert crowded["devices"][0]["first_layer"] == 80 - sum(layers(crowded))
    for device in crowded["devices"]:
        assert device["budget_bytes"] - device["planned_bytes"] < 560 * MIB


def test_what_the_cards_leave_goes_to_memory_and_then_to_the_disk(llama, replay):
    model, cards = llama("Q4_K_M", "70b"), [card(12 * GIB), card(8 * GIB)]
    roomy, tight = replay(model, cards), replay(model, cards, mem="8G")
    assert roomy["streamed_bytes_per_token"] == 0
    assert sum(layers(tight)) >= sum(layers(roomy)) and tight["peak_bytes"] <= 8 * GIB
    on_cards = sum(device["weight_bytes"] for device in tight["devices"])
    placed = on_cards + tight["weight_bytes"] + tight["streamed_bytes_per_token"]
    assert placed == pytest.approx(model.stat().st_size, rel=0.02)


def test_a_model_larger_than_the_hosts_memory_loads_onto_cards(llama, replay):
    plan = replay(llama(), [card(24 * GIB)], mem="1500M")
    assert layers(plan) == [32] and plan["streamed_bytes_per_token"] == 0


def test_two_npus_split_a_model_and_its_cache_evenly(llama, replay):
    eight = [npu(64 * GIB)] * 8
    for plan in replay(llama(), eight, "--device", "CANN2,CANN5"), replay(llama(), eight[:2]):
        first, second = plan["devices"]
        assert sum(layers(plan)) == 32 and plan["context"] == 131072 and plan["cache_bytes"] == 0
        assert abs(first["planned_bytes"] - second["planned_bytes"]) < layer_bytes(plan)
        for device in plan["devices"]:
            assert device["cache_bytes"] == device["layers"] * 2 * CACHE_VALUES * 131072


def test_eight_npus_take_a_run_of_layers_each(llama, replay):
    plan = replay(llama(shape="70b"), [npu(64 * GIB)] * 8)
    assert sum(layers(plan)) == 80 and max(layers(plan)) - min(layers(plan)) <= 2
    assert [d["first_layer"] for d in plan["devices"]] == [sum(layers(plan)[:i]) for i in range(8)]


def test_what_an_npu_cannot_run_stays_on_the_cpu_with_the_reason(llama, replay):
    eight = [npu(64 * GIB)] * 8
    plan = replay(llama("Q4_K_M"), eight, "-ngl", "all")
    assert layers(plan) == [0] * 8 and plan["device_host_bytes"] == 0
    assert "32 layers stay on the CPU: CANN0 cannot multiply Q4_K" in plan["device_note"]
    assert "output matrix stays on the CPU: CANN0 cannot multiply Q6_K" in plan["device_note"]
    assert sum(layers(replay(llama("Q4_0"), eight))) == 32
    assert "Q8_0 keys" in replay(llama(), eight, "-ctk", "q8_0")["device_note"]


def test_flags_override_the_placement(llama, replay):
    model, cards = llama("Q8_0"), [card(12 * GIB), card(24 * GIB)]
    assert layers(replay(model, cards, "-ts", "3,1")) == [24, 8]
    assert layers(replay(model, cards, "-ts", "1")) == [32, 0]
    assert layers(replay(model, cards, "-ts", "1/1", "-ngl", 10)) == [5, 5]
    assert layers(replay(model, cards, "--vram-budget", "0,50%")) == [0, 32]
    assert layers(replay(model, cards, "-ngl", 0)) == []
    assert layers(replay(model, cards, "--vram-budget", 0)) == []
    (only,) = replay(model, cards, "-sm", "none", "-ngl", 7)["devices"]
    assert (only["name"], only["layers"], only["has_output"]) == ("CUDA1", 7, False)
    backwards = replay(model, cards, "--device", "cuda1, cuda0", "--vram-budget", "6GB,99")
    assert [(d["name"], d["budget_bytes"]) for d in backwards["devices"]] == [
        ("CUDA1", 6 * 10**9),
        ("CUDA0", 12 * GIB),
    ]


@pytest.mark.parametrize(
    "forced", [("-ngl", 99), ("-ngl", 30, "-ts", "1,3"), ("-c", 131072, "-ngl", 20)]
)
def test_too_small_a_budget_for_what_was_forced_is_refused_with_flags_that_work(
    llama, replay, forced
):
    model, cards, flags = llama(), [card(24 * GIB)] * 2, [*forced, "--vram-budget", 6]
    refused = replay(model, cards, *flags, status=3)
    assert not refused["fits"] and "budget is 6.00 GiB" in refused["error"]["message"]
    assert any(d["planned_bytes"] > d["budget_bytes"] for d in refused["devices"])
    fixes = refused["error"]["message"].split("This would work: ")[1].split("; or ")
    assert [fix.split()[0] for fix in fixes] == ["-ngl", "--vram-budget", "--device"]
    for fix in fixes:
        assert replay(model, cards, *flags, *fix.split())["fits"]
    one_more = int(fixes[0].split()[1]) + 1
    replay(model, cards, *flags, "-ngl", one_more, status=3)


def test_a_device_that_holds_nothing_is_refused_only_if_it_was_named(llama, replay):
    cards = [card(512 * MIB)]
    assert layers(replay(llama(), cards)) == [0]
    replay(llama(), cards, "--device", "CUDA0", status=3)


def test_the_drivers_host_memory_is_in_the_budget(llama, replay):
    cards = [card(24 * GIB)]
    alone = replay(llama(), cards, mem="1G")
    assert layers(alone) == [0] and "driver" in alone["device_note"]
    refused = replay(llama(), cards, "-ngl", 99, mem="1G", status=3)
    enough = re.search(r"--mem (\d+M)", refused["error"]["message"])[1]
    assert layers(replay(llama(), cards, "-ngl", 99, mem=enough)) == [32]


@pytest.mark.parametrize("mem", [4, 12, 32])
def test_a_shared_device_counts_against_host_memory(llama, replay, mem):
    plan = replay(llama(), [card(32 * GIB, kind="shared")], "--device", "CUDA0", mem=f"{mem}G")
    assert plan["devices"][0]["planned_bytes"] < plan["device_host_bytes"] < plan["peak_bytes"]
    assert 0.85 * mem * GIB < plan["peak_bytes"] <= mem * GIB
    assert (plan["streamed_bytes_per_token"] == 0) == (layers(plan) == [32]) == (mem == 32)


def test_only_real_accelerators_are_used_unasked_and_each_once(llama, replay):
    def used(devices, *flags):
        return [device["name"] for device in replay(llama("Q4_0"), devices, *flags)["devices"]]

    native = card(8 * GIB, bus_id="0000:01:00.0")
    again = native | {"name": "Vulkan", "backend": "vulkan"}
    integrated = again | {"kind": "shared", "bus_id": "0000:00:02.0"}
    software = again | {"kind": "software", "bus_id": ""}
    assert used([native, again, integrated, software]) == ["CUDA0"]
    assert used([software, integrated]) == ["Vulkan1"]
    assert used([software]) == [] and used([software], "-ngl", 2) == ["Vulkan0"]


def test_a_device_without_flash_attention_gets_scratch_for_the_scores(llama, replay):
    flags = ["-c", 8192, "-b", 256]
    (flash,) = replay(llama("Q4_0"), [card(24 * GIB)], *flags)["devices"]
    (plain,) = replay(llama("Q4_0"), [card(24 * GIB, flash_heads={})], *flags)["devices"]
    assert plain["scratch_bytes"] - flash["scratch_bytes"] >= 8192 * 256 * 32 * 4


def test_a_mask_has_room_for_the_whole_tiles_that_cuda_scans(llama, replay):
    (device,) = replay(llama("Q4_0"), [card(24 * GIB)], "-c", 8192, "-b", 1030)["devices"]
    assert device["mask_bytes"] >= 17 * 64 * 8192 * 2


# Of Qwen3-30B-A3B: a layer's experts, at the 4.5 to 6.6 bits of Q4_K_M.
EXPERT_LAYER_BYTES = 128 * 3 * 2048 * 768 * 5.2 / 8


@pytest.mark.parametrize("mem", [32, 8])
def test_a_small_card_takes_every_layer_of_an_expert_model_and_some_experts(llama, replay, mem):
    model = llama("Q4_K_M", "30b-a3b")
    plan = replay(model, [card(8 * GIB)], mem=f"{mem}G")
    (device,) = plan["devices"]
    assert device["layers"] == 48 and device["has_output"] and plan["cache_bytes"] == 0
    assert 28 < host_expert_layers(plan) < 36 and "budgets are full" in plan["device_note"]
    assert plan["context"] == 4096 and plan["batch"] >= 512 and plan["peak_bytes"] <= mem * GIB
    assert device["budget_bytes"] - device["planned_bytes"] < EXPERT_LAYER_BYTES
    assert (plan["streamed_bytes_per_token"] == 0) == (mem == 32)
    if mem == 32:
        placed = device["weight_bytes"] + plan["weight_bytes"]
        assert placed == pytest.approx(model.stat().st_size, rel=0.02)


def test_experts_follow_the_room_that_cards_have(llama, replay):
    model = llama("Q4_K_M", "30b-a3b")
    for cards in [card(24 * GIB)], [card(12 * GIB)] * 2:
        roomy = replay(model, cards)
        assert roomy["device_note"] is None and roomy["context"] > 16384
    long = replay(model, [card(8 * GIB)], "-c", 32768, "-ngl", 99)
    assert layers(long) == [48] and host_expert_layers(long) > 36
    two = replay(model, [card(8 * GIB), card(4 * GIB)])
    assert sum(layers(two)) == 48 and 20 < host_expert_layers(two) < 28
    least = replay(model, [card(1400 * MIB)])
    assert 0 < layers(least)[0] == host_expert_layers(least) < 48


def test_flags_keep_experts_on_the_cpu(llama, replay):
    model, cards = llama("Q4_K_M", "30b-a3b"), [card(24 * GIB)]
    for flags, kept in (["--n-cpu-moe", 10], 10), (["--cpu-moe"], 48):
        plan = replay(model, cards, *flags)
        assert layers(plan) == [48] and host_expert_layers(plan) == kept
        assert "says so" in plan["device_note"] and plan["context"] == 40960
        assert plan["weight_bytes"] == pytest.approx(kept * EXPERT_LAYER_BYTES, rel=0.1)


def test_a_shared_device_leaves_experts_to_the_hosts_cache_when_memory_is_short(llama, replay):
    model, shared = llama("Q4_K_M", "30b-a3b"), [card(32 * GIB, kind="shared")]
    assert replay(model, shared, mem="32G")["device_note"] is None
    plan = replay(model, shared, "--device", "CUDA0", mem="12G")
    assert layers(plan) == [48] and host_expert_layers(plan) == 48
    assert plan["weight_bytes"] > 7 * GIB


def test_a_hybrids_state_on_a_card_counts_again_for_a_snapshot(llama, replay):
    model, shape = llama("Q4_K_M", "hybrid-0.8b"), ["-c", 4096]
    plain, drafting = (
        replay(model, [card(8 * GIB)], *shape, *more) for more in (["--draft", 0], [])
    )
    state = 18 * 4 * (16 * 128 * 128 + 3 * 6144)
    assert plain["device_note"] is None
    assert plain["devices"][0]["cache_bytes"] == state + 6 * 4096 * 2 * 512 * 2
    assert drafting["devices"][0]["cache_bytes"] == plain["devices"][0]["cache_bytes"] + state


def test_a_record_that_names_no_newer_op_keeps_those_on_the_cpu(llama, replay):
    older = card(24 * GIB, abilities=ABILITIES)
    del older["expert_types"]
    assert layers(replay(llama(), [older])) == [32]
    plan = replay(llama("Q4_K_M", "30b-a3b"), [older])
    assert host_expert_layers(plan) == 48 and "lacks the op route" in plan["device_note"]


def test_the_plan_draws_a_bar_for_each_device(llama, tmp_path):
    record = write_record(tmp_path / "two.json", [card(12 * GIB), card(8 * GIB)])
    shown = snug("plan", llama(), "--device-record", record, "--mem", "8G").stdout
    assert len(re.findall(r"^\[.{12,}\]$", shown, re.M)) == 3
    assert shown.count("left to the driver") == 2 and "CUDA1" in shown
    shown = snug("plan", llama(), "--device-record", record, "--mem", "8G", "-ts", 1).stdout
    assert re.search(r"^CUDA1 .*\n +unused$", shown, re.M)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--device CUDA7", "no device 'CUDA7'. --device takes: CUDA0, CUDA1, none"),
        ("--device CUDA0,", "no device ''"),
        ("--device CUDA0,cuda0", "Name it once"),
        ("--vram-budget 1,2,3", "3 sizes for 2 devices"),
        ("--vram-budget 101%", "at most 100%"),
        ("--vram-budget 8,", "a size such as"),
        ("-ts 1,1,1", "3 proportions for 2 devices"),
        ("-ts 1,-1", "proportions"),
        ("-ts 1,1 -sm none", "-sm none"),
        ("-sm row", "none|layer"),
        ("-ngl many", "a number of layers"),
    ],
)
def test_wrong_flags_are_explained(llama, replay, flags, words):
    refused = replay(llama(), [card(8 * GIB)] * 2, *flags.split(), status=2)
    assert words in refused["error"]["message"]


@pytest.mark.parametrize(
    "change",
    [{"alignment": 0}, {"kind": "quantum"}, {"free_bytes": -1}, {"backend": "x" * 99}]
    + [{key: None} for key in ("description", "matrix_types", "row_padding")],
)
def test_a_damaged_record_is_refused(llama, replay, change):
    message = replay(llama(), [card(GIB) | change], status=2)["error"]["message"]
    assert f'"{next(iter(change))}" is missing or wrong' in message


def test_a_plan_says_what_context_a_fixed_cache_allows(llama, replay):
    flags = llama(), [card(24 * GIB)], "-ngl", 33
    plan = replay(*flags)
    most = plan["largest_context"]
    assert plan["context"] <= most < synthetic.SHAPES["8b"].context
    (device,) = replay(*flags, "-c", most)["devices"]
    assert device["cache_bytes"] >= 32 * 2 * CACHE_VALUES * most
    assert not replay(*flags, "-c", most + 256, status=3)["fits"]
