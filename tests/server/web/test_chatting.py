"""Streaming, errors, the keyboard and the layouts, with scripted answers."""

from threading import Event

from selenium.webdriver import Keys
from support.browser import until
from support.scripted_chat import END, Handler, content, event

MIB = 2**20


def test_history_regenerate_and_edit(page, script):
    page.configure(system="Be brief.", temperature=0, thinking="off")
    script.reply(event(choices=[{"delta": {"reasoning_content": "Hm."}}]), content("First"), END)
    page.ask("One")
    page.ask("Two")
    assert script.requests[-1] == {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "One"},
            {"role": "assistant", "content": "First"},
            {"role": "user", "content": "Two"},
        ],
        "temperature": 0,
        "chat_template_kwargs": {"enable_thinking": False},
        "stream": True,
        "stream_options": {"include_usage": True},
    }

    page.click("Regenerate")
    assert page.wait_for_answer() == "Answer 3"
    assert script.requests[-1] == script.requests[-2]

    page.click("Edit the message", within=".turn:first-child")
    page.paste("Other")
    page.press(Keys.ENTER)
    page.wait_for_answer()
    assert script.last_messages() == ["Be brief.", "Other"]
    assert page.texts(".prompt, .answer") == ["Other", "Answer 4"]
    page.click("Undo")
    assert page.texts(".prompt, .answer") == ["One", "First", "Two", "Answer 3"]


def test_a_growing_answer_lets_the_reader_be(page, script):
    first, second = Event(), Event()
    more = content(" 🌤 done**\n\n" + "More.\n\n" * 20)
    middle = more.index("🌤".encode()) + 2
    start = content("A line.\n\n" * 40 + "**Half")
    script.reply(start, more[:middle], first, more[middle:], second, END)
    left = (
        "const s = document.getElementById('scroller');"
        "return s.scrollHeight - s.clientHeight - s.scrollTop"
    )
    page.send("Tell me")
    assert page.text(".answer strong") == "Half"
    assert page.run(left) <= 1

    page.run("document.getElementById('scroller').scrollTop = 0")
    page.run("getSelection().selectAllChildren(document.querySelector('.answer strong'))")
    first.set()
    until(lambda: page.texts(".answer strong") == ["Half 🌤 done"])
    assert page.run(left) > 1000
    assert page.run("return String(getSelection())").startswith("Half")
    page.click("Go to the end")
    assert page.run(left) <= 1

    page.send("Too soon")
    assert "still being written" in page.text(".notice")
    page.click("New conversation")
    second.set()
    until(lambda: not page.texts("#stop"))
    page.click("Tell me")
    assert page.text(".answer").endswith("More.")
    assert page.find("#prompt").get_property("value") == "Too soon"


def test_errors_say_why_and_lose_nothing(page, script):
    page.ask("One")
    script.reply(b"{}", status=429)
    page.click("Regenerate")
    assert "busy" in page.text(".error p") and "in 3 s" in page.text(".error p")
    script.reply(b"<h1>Bad Gateway</h1>", status=502)
    page.click("Try again")
    until(lambda: "status 502" in page.text(".error p"))
    script.reply(b'{"error": {"code": "context_length_exceeded", "message": "no"}}', status=400)
    page.click("Try again")
    until(lambda: page.text(".error p") == "The conversation is too long: no.")
    page.click("Undo")
    assert page.texts(".answer") == ["Answer 1"]

    script.reply(content("Part"))
    assert page.ask("Two") == "Part"
    assert "broke before the answer ended" in page.text(".error p")
    script.reply(event(error={"message": "<i>the disk</i> failed"}))
    page.ask("Three")
    assert page.text(".error p").endswith("<i>the disk</i> failed")
    page.ask("Four")
    assert script.last_messages() == ["One", "Answer 1", "Two", "Part", "Four"]


def test_keyboard_and_screen_reader(page, script):
    page.press("a")
    page.driver.switch_to.active_element.send_keys(Keys.SHIFT, Keys.ENTER)
    composition = {"text": "にほん", "selectionStart": 3, "selectionEnd": 3}
    page.driver.execute_cdp_cmd("Input.imeSetComposition", composition)
    enter = {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13}
    page.driver.execute_cdp_cmd("Input.dispatchKeyEvent", enter)
    page.driver.execute_cdp_cmd("Input.insertText", {"text": "日本"})
    assert page.texts(".prompt") == []
    page.press(Keys.ENTER)
    until(lambda: page.texts("#announcer") == ["Answer 1"])
    assert script.last_messages() == ["a\n日本"]
    assert page.run("return document.activeElement.id") == "prompt"

    def unnamed_controls():
        nodes = page.driver.execute_cdp_cmd("Accessibility.getFullAXTree", {})["nodes"]
        roles = {"button", "textbox", "spinbutton", "combobox", "checkbox", "meter", "dialog"}
        controls = [node for node in nodes if node.get("role", {}).get("value") in roles]
        assert len(controls) > 10
        return [node for node in controls if not node["name"]["value"]]

    assert unnamed_controls() == []
    page.find("#settings-open").send_keys(Keys.ENTER)
    assert unnamed_controls() == []
    page.press("Forgotten", Keys.ESCAPE)
    assert page.run("return document.activeElement.id") == "settings-open"
    page.ask("b")
    assert script.last_messages() == ["a\n日本", "Answer 1", "b"]


def test_themes_and_a_phone(page, script):
    def is_dark():
        colour = page.run("return getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0]) < 128

    assert not is_dark()
    page.emulate(scheme="dark")
    assert is_dark()
    page.configure(theme="light")
    assert not is_dark()

    wide = "w" * 300
    script.reply(content(f"{wide}\n\n```\n{wide}\n```\n\n|{wide}|b|\n|-|-|\n|1|2|"), END)
    page.ask(wide)
    page.emulate(320, 640, phone=True)
    until(lambda: page.texts(".panel") == [])
    too_wide = """return [...document.querySelectorAll('body, header, #scroller, .answer, form')]
        .filter((it) => it.scrollWidth > 320).map((it) => it.id || it.className || it.tagName)"""
    assert page.run(too_wide) == []
    page.click("Conversations")
    assert page.run("return document.getElementById('main').inert")
    page.press(Keys.ESCAPE)
    assert page.texts(".panel") == []
    assert page.run("return document.activeElement.id") == "sidebar-toggle"


def test_the_memory_picture_is_to_scale_and_recovers(tab, script):
    device = {"name": "GPU0", "description": "<b>Card</b>", "layers": 9}
    script.plan = {
        "plan": {
            "peak_bytes": 1000 * MIB,
            "scratch_bytes": 50 * MIB,
            "overhead_bytes": 80 * MIB,
            "loan_bytes": 30 * MIB,
            "server_bytes": 10 * MIB,
            "cache_tokens": 1000,
            "devices": [{**device, "planned_bytes": 300 * MIB, "budget_bytes": 400 * MIB}],
            "ranks": [{"host": "desk", "layers": 4, "peak_bytes": MIB, "budget_bytes": 2 * MIB}],
        },
        "use": {
            "weight_bytes": 580 * MIB,
            "stream_buffer_bytes": 100 * MIB,
            "cache_bytes": 200 * MIB,
            "loan_bytes": 20 * MIB,
            "cache_reserved_tokens": 250,
            "cache_reusable_tokens": 100,
            "streamed_bytes_per_token": 1536 * MIB,
        },
    }
    tab.open(script.url)
    squares = tab.run("return [...document.querySelectorAll('#squares i')].map((i) => i.className)")
    assert {name: squares.count(name) * 5 for name in squares} == {
        "weights": 580,
        "stream": 100,
        "active": 50,
        "reusable": 20,
        "empty": 130,
        "scratch": 50,
        "requests": 10,
        "loan": 20,
        "overhead": 40,
    }
    panel = " ".join(tab.text("#memory").split())
    assert "GPU0 <b>Card</b> 300 MiB planned of 400 MiB, 9 layers" in panel
    assert "Rank 0 desk 1.00 MiB planned of 2.00 MiB, 4 layers" in panel
    assert "Weights, streamed 1.50 GiB a token" in panel

    script.gone = True
    tab.ask("Hello?")
    assert "cannot be reached" in tab.text("#notice-server")
    assert "These figures are old" in tab.text("#memory")
    script.gone = False
    # The notice can go at any moment now, which would move the button from under a mouse.
    assert tab.texts(".error button") == ["Try again"]
    tab.find(".error button").send_keys(Keys.ENTER)
    assert tab.wait_for_answer() == "Answer 1"
    until(lambda: tab.texts(".notice") == [])


def test_the_memory_panel_shows_the_disk_and_other_programs(tab, script):
    def panel():
        return " ".join(tab.text("#memory").split())

    use = {"budget_bytes": 1000 * MIB, "allowed_bytes": 600 * MIB, "shrinks_total": 1}
    use |= {"cache_bytes": 100 * MIB, "spilled_bytes": 300 * MIB, "requests_paused": 2}
    script.plan = {"use": use | {"cache_reserved_tokens": 200, "cache_reusable_tokens": 800}}
    tab.open(script.url)
    assert "Cache, held for answers 80.0 MiB Cache, kept for reuse 20.0 MiB" in panel()
    assert "Cache, spilled 300 MiB" in panel() and "Paused for memory 2 requests" in panel()
    assert "Taken by other programs 400 MiB Snug shrank once for other programs." in panel()
    script.plan["use"] |= {"allowed_bytes": 1000 * MIB, "regrowths_total": 1}
    until(lambda: "and grew back once." in panel() and "Taken" not in panel())


def test_the_panel_shows_the_drafter_and_its_acceptance(tab, script):
    use = {"draft_tokens_total": 200, "accepted_draft_tokens_total": 150}
    script.plan = {"plan": {"drafter": "copy"}, "use": use}
    tab.open(script.url)
    assert "Drafter copy Guesses accepted 75.0%" in " ".join(tab.text("#memory").split())


def test_without_the_libraries_answers_are_plain_text(tab, script, monkeypatch):
    serve = Handler.do_GET
    monkeypatch.setattr(
        Handler, "do_GET", lambda it: it.send_error(404) if "libraries" in it.path else serve(it)
    )
    script.reply(content("**a**\n  <b>"), END)
    assert tab.open(script.url).ask("Hello") == "**a**\n  <b>"
