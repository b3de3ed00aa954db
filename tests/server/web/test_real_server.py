"""The page against `snug serve` itself, on a model that recites a known answer."""

from selenium.webdriver import Keys
from support.browser import until
from support.serving import refusing, serving

UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def bytes_of(text):
    number, unit = text.split()
    return float(number) * UNITS[unit]


def test_markup_in_messages_stays_text(tab, server):
    question = "<img src=x onerror=window.ran=1> **why** </textarea>?"
    tab.open(server.url).ask(question)

    assert tab.texts(".prompt") == tab.texts("#conversations .title") == [question]
    assert tab.texts(".answer h4") == ["Sky"]
    assert tab.texts(".answer strong") == ["blue"]
    assert tab.texts(".answer p") == [
        "It is blue 🌤 <script>window.ran=1</script> <img src=x onerror=window.ran=1>"
        " [click](javascript:window.ran=1)"
    ]
    assert tab.texts(".reasoning p") == []
    tab.find(".reasoning summary").click()
    assert tab.text(".reasoning p") == "Plan <b onmouseover=window.ran=1>it</b>."
    assert tab.run("return document.querySelector('#turns :is(script, img, a, b)')") is None
    assert tab.run("return window.ran") is None
    requested = tab.run("return performance.getEntriesByType('resource').map((it) => it.name)")
    assert all(name.startswith(server.url) and not name.endswith("/x") for name in requested)

    # The button confirms only for a moment, so the page keeps what it said.
    tab.run("""const button = document.querySelector('.copy-code');
        window.labels = [];
        new MutationObserver(() => labels.push(button.innerText))
            .observe(button, {childList: true})""")
    tab.click("Copy")
    assert until(lambda: tab.run("return labels"))[0] == "Copied"
    tab.find("#prompt").send_keys(Keys.CONTROL, "v")
    assert until(lambda: tab.find("#prompt").get_property("value")) == "<p>a & b</p>"


def test_figures_are_the_servers_and_stop_frees_it(tab, server):
    before = server.state()
    tab.open(server.url).configure(
        system="Be brief.",
        temperature=0.5,
        top_k=5,
        top_p=0.9,
        min_p=0.1,
        repeat_penalty=1.05,
        seed=7,
        max_tokens=4,
        thinking="on",
    )
    assert tab.ask("Why?") == "Sky"
    assert tab.text(".figures").startswith("Cut off by the token limit")
    assert " 4 tokens " in tab.text(".figures") and "tokens/s" in tab.text(".figures")
    used = server.state()["use"]["prompt_tokens_total"] - before["use"]["prompt_tokens_total"] + 4
    assert tab.text("#context") == f"{used} of 131,072 tokens"

    plan, use = before["plan"], server.state()["use"]
    held = sum(use[f"{part}_bytes"] for part in ("weight", "stream_buffer", "cache", "loan"))
    held += plan["scratch_bytes"] + plan["overhead_bytes"] - plan["loan_bytes"]
    until(lambda: abs(sum(map(bytes_of, tab.texts("#parts dd"))) / held - 1) < 0.01)
    parts = dict(zip(tab.texts("#parts dt"), map(bytes_of, tab.texts("#parts dd")), strict=True))
    assert abs(parts["Weights"] / plan["weight_bytes"] - 1) < 0.01
    assert 0 < bytes_of(tab.text("#resident")) <= bytes_of(tab.text("#budget .budget dd"))

    tab.configure(max_tokens="")
    tab.send("Go on for ever.")
    until(lambda: "again again" in tab.texts(".answer")[-1] and tab.texts("#squares .active"))
    tab.press(Keys.ESCAPE)
    assert "again again" in tab.wait_for_answer()
    assert tab.text(".figures").startswith("Stopped")
    server.wait_for(requests_running=0)


def test_key_then_too_long_then_gone(tab, reciter):
    with serving(reciter, "-c", 128, "-t", 1, "--api-key", "s3cret") as server:
        tab.open(server.url)
        assert tab.text("#notice-server p") == "The server needs an API key."
        for key, notices in [("wrong", ["The server refused the API key."]), ("s3cret", [])]:
            tab.click("Enter the key")
            tab.paste(key)
            tab.press(Keys.ENTER)
            until(lambda notices=notices: tab.texts(".notice p") == notices)
        assert "s3cret" not in tab.run("return JSON.stringify(localStorage)")

        assert "It is blue" in tab.ask("First")
        tab.ask("Second")
        assert "too long" in tab.text(".error p") and "128" in tab.text(".error p")
        tab.click("Leave out earlier messages")
        assert "It is blue" in tab.wait_for_answer()
        assert len(tab.texts(".cut")) == 1 and tab.texts(".error") == []

    with refusing(server.port):
        tab.ask("Third")
        assert "cannot be reached" in tab.text(".error p")
        until(lambda: tab.texts("#memory-brief") == ["Offline"])
