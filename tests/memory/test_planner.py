"""The planner, on models of real shapes that are only planned."""

import itertools

import pytest
from support import synthetic
from support.hub_user import user  # noqa: F401
from support.memory import GIB, MIB, NO_SPILL, budget, measures_memory, plan, prompt
from support.mock_hub import files_under


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    path = tmp_path_factory.mktemp("shapes") / "8b.gguf"
    return synthetic.write_gguf(path, synthetic.SHAPES["8b"], "Q4_K_M", hollow=True)


def plan_rungs(model, *flags):
    """Plans for falling budgets, of which the first three hold all weights."""
    plans = [plan(model, "--mem", size, *flags) for size in ("64G", "8G", "4.6G", "4G", "128M")]
    assert [rung["streamed_bytes_per_token"] > 0 for rung in plans] == 3 * [False] + 2 * [True]
    assert {rung["cache_type_k"] for rung in plans} == {"f16"}
    return plans


def test_every_budget_offers_the_trained_context(llama_8b):
    assert {rung["context"] for rung in plan_rungs(llama_8b)} == {131072}


def test_without_a_disk_the_context_is_nearly_the_longest_that_fits(llama_8b):
    ample, *others, least = plan_rungs(llama_8b, *NO_SPILL)
    assert ample["context"] == 131072 and 512 <= least["context"] <= least["largest_context"]
    for rung in others:
        assert 0.95 * rung["largest_context"] < rung["context"] <= rung["largest_context"] < 131072


@pytest.mark.parametrize("flags", [(), NO_SPILL], ids=["spill", "none"])
def test_an_empty_cache_pushes_out_no_weights(llama_8b, flags):
    short, long = (plan(llama_8b, "--mem", "4G", "-c", size, *flags) for size in (1024, 30000))
    assert long["weight_bytes"] > short["weight_bytes"] - 16 * MIB


@pytest.mark.parametrize(("flags", "room"), [((), 512), (("-n", 3000), 3000)])
def test_a_long_prompt_leaves_room_for_its_answer(llama_8b, flags, room):
    """Even where the cache then takes nearly all of the budget."""
    flags = (*prompt(5000), *flags, *NO_SPILL)
    least = plan(llama_8b, "-c", 5000 + room, *flags)["minimum_bytes"] + 4 * MIB
    assert 5000 + room <= plan(llama_8b, *budget(least), *flags)["context"] < 5000 + room + 128


@measures_memory
def test_what_the_user_set_is_kept_and_spare_memory_goes_to_weights(llama_8b):
    sizes = [256 * MIB, GIB, 2 * GIB, 4 * GIB]
    plans = [plan(llama_8b, "-c", 512, "-b", 100, *budget(size)) for size in sizes]
    for described in plans:
        assert (described["context"], described["batch"]) == (512, 100)
        assert 0 <= described["budget_bytes"] - described["peak_bytes"] < 8 * MIB
    for smaller, larger in itertools.pairwise(plans):
        saved = smaller["streamed_bytes_per_token"] - larger["streamed_bytes_per_token"]
        saved += larger["stream_buffer_bytes"] - smaller["stream_buffer_bytes"]
        assert saved == pytest.approx(larger["budget_bytes"] - smaller["budget_bytes"], rel=0.02)


@measures_memory
def test_the_largest_contexts_are_the_largest(llama_8b):
    flags = "--mem", "6G", *NO_SPILL
    described = plan(llama_8b, *flags)
    most, resident = described["largest_context"], described["largest_resident_context"]
    assert plan(llama_8b, *flags, "-c", most)["fits"]
    plan(llama_8b, *flags, "-c", most + 64, status=3)
    # With -c, the resident budget is the one that holds all weights beside that whole context.
    assert plan(llama_8b, *flags, "-c", resident)["resident_bytes"] <= 6 * GIB
    assert plan(llama_8b, *flags, "-c", resident + 64)["resident_bytes"] > 6 * GIB


def test_a_window_bounds_the_cache(models):
    short, long = (plan(models("window"), "-b", 32, "-c", size) for size in (1024, 8192))
    assert short["cache_bytes"] == long["cache_bytes"] < MIB


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_hub_name_is_planned_from_its_headers(user, models, kind):  # noqa: F811
    local = models(kind)
    files = files_under(local if local.is_dir() else local.parent)
    user.hub.publish("org/model", files)
    flags = ("-c", 512, "-b", 32, "--mem", "1G")
    remote, here = plan("org/model", *flags), plan(local, *flags)
    for part in ("weight_bytes", "cache_bytes", "scratch_bytes"):
        assert remote[part] == here[part]
    streaming = plan("org/model", *flags, *budget(remote["resident_bytes"] - 8 * MIB))
    assert streaming["disk_assumed"] and streaming["expected_tokens_per_second"] > 0
    sent = sum(request.sent_bytes for request in user.hub.requests)
    assert sent / 2 < sum(map(len, files.values())) / 8
    assert not [path for path in user.home.rglob("*") if path.stat().st_size > MIB]
