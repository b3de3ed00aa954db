"""Conversations outlive the tab, and none is lost without a word."""

import json
from threading import Event

from selenium.webdriver import Keys
from support.browser import until
from support.scripted_chat import END, content

PREFIX = "snug.conversation."
TITLES = "#conversations .title"
VERSION_1 = {
    "version": 1,
    "revision": "1-2-3",
    "title": "Kept",
    "updated": 1767225600000,
    "firstSent": 0,
    "turns": [{"prompt": "Old question", "answer": "Old answer", "finish": "stop"}],
}


def stored(page):
    items = page.run("return {...localStorage}")
    return {key.removeprefix(PREFIX): text for key, text in items.items() if key.startswith(PREFIX)}


def act_on(page, title, action):
    page.click(title)
    page.click(action, within="#conversations .current")


def test_reload_rename_delete_export_and_import(page, script, downloads):
    page.ask("Où est la gare?")
    gate = Event()
    script.reply(content("Half an"), gate, END)
    page.send("And then?")
    until(lambda: page.texts(".answer")[-1] == "Half an")
    page.reload()
    gate.set()
    assert page.texts(".prompt, .answer") == ["Où est la gare?", "Answer 1", "And then?", "Half an"]

    act_on(page, "Où est la gare?", "Rename")
    page.press("../Gare <1>", Keys.ENTER)
    act_on(page, "../Gare <1>", "Export as Markdown")
    assert downloads("Gare-1.md").read_text() == (
        "# ../Gare <1>\n\n## You\n\nOù est la gare?\n\n## Assistant\n\nAnswer 1\n\n"
        "## You\n\nAnd then?\n\n## Assistant\n\nHalf an\n"
    )
    page.click("Export all")
    exported = downloads("snug-conversations.json")

    act_on(page, "../Gare <1>", "Delete")
    assert stored(page) == {} and page.texts(".prompt") == []
    page.click("Undo")
    assert len(stored(page)) == 1
    act_on(page, "../Gare <1>", "Delete")

    text = exported.read_text()
    for data, outcome in [
        (text[:-9].encode(), "was not imported"),
        (text.replace('"version": 1', '"version": 2').encode(), "a newer Snug wrote it"),
        (text.replace("\n", "\r\n").encode("utf-16"), "Imported 1 new conversation."),
        (text.encode("utf-8-sig"), "Imported 0 new conversations."),
        (text.encode("latin-1"), "it is not UTF-8 or UTF-16 text"),
        (f"\ufeff{text}".encode("utf-16-be"), "Imported 0 new conversations."),
        (text.replace("../Gare", "\ufffd🌤").encode(), "Imported 1 new conversation."),
    ]:
        exported.write_bytes(data)
        page.find("#import-file").send_keys(str(exported))
        until(lambda outcome=outcome: outcome in page.text("#notice-import"))
    page.click("../Gare <1>")
    assert page.texts(".prompt") == ["Où est la gare?", "And then?"]


def test_damaged_and_full_storage(page, downloads):
    records = {
        "good": json.dumps(VERSION_1),
        "cut": json.dumps(VERSION_1)[:-20],
        "wrong": json.dumps({**VERSION_1, "turns": [{"prompt": "a", "answer": 5}]}),
        "newer": json.dumps({**VERSION_1, "version": 2}),
    }
    items = {PREFIX + name: text for name, text in records.items()} | {"snug.settings": "{"}
    page.run("Object.assign(localStorage, arguments[0])", items)
    page.reload()
    assert page.texts(TITLES) == ["Kept"]
    assert "3 stored conversations cannot be read" in page.text("#notice-unreadable")
    assert "settings cannot be read" in page.text("#notice-settings")
    page.click("Download as stored")
    assert records["cut"] in downloads("snug-unreadable.txt").read_text()

    page.run("""for (let size = 2 ** 23, i = 0; size >= 1; i++)
        try { localStorage.setItem(`filler${i}`, 'x'.repeat(size)) } catch { size /= 2 }""")
    page.click("Kept")
    page.ask("No room")
    assert "storage is full" in page.text("#notice-unsaved")
    assert stored(page) == records
    page.click("Export all", within="#notices")
    turns = json.loads(downloads("snug-conversations.json").read_text())["conversations"][0][
        "turns"
    ]
    assert [turn["answer"] for turn in turns] == ["Old answer", "Answer 1"]

    page.run("Object.keys(localStorage).forEach((k) => /^fill/.test(k) && delete localStorage[k])")
    page.click("Delete", within="#notices")
    assert page.texts("#notice-unsaved, #notice-unreadable") == []
    assert list(stored(page)) == ["good"] and "No room" in stored(page)["good"]


def test_two_tabs_share_and_a_clash_keeps_both(page, script):
    page.ask("One")
    windows, first, url = (
        page.driver.switch_to,
        page.driver.current_window_handle,
        page.driver.current_url,
    )
    windows.new_window("window")
    second = page.driver.current_window_handle
    try:
        page.open(url).ask("Two")
        windows.window(first)
        until(lambda: page.texts(".answer") == ["Answer 1", "Answer 2"])
        assert page.texts(TITLES) == ["One"]

        gate = Event()
        script.reply(content("Slow"), gate, content(" answer"), END)
        page.send("From the first")
        until(lambda: not script.replies)
        windows.window(second)
        until(lambda: "From the first" in page.texts(".prompt"))
        page.ask("From the second")
    finally:
        windows.window(second)
        page.driver.close()
        windows.window(first)
    gate.set()
    assert page.wait_for_answer() == "Slow answer"
    assert "(copy)" in page.text("#notice-copied")
    endings = {json.loads(text)["turns"][-1]["answer"] for text in stored(page).values()}
    assert {"Slow answer", "Answer 4"} <= endings
