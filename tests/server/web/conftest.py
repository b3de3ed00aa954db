import pytest

pytest.importorskip("selenium")

from support import browser as chromium
from support.program import SANITIZED
from support.reciter import END, write_reciter
from support.scripted_chat import ScriptedServer
from support.serving import serving

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}\n{% endfor %}"
    "{{ '!' if messages[-1].content == 'Go on for ever.' else '?' }}"
)
CONTEXT = 1 << 17  # An endless answer takes minutes to fill this context.
RECITAL = [
    "<think>",
    "Plan <b onmouseover=window.ran=1>it</b>.",
    "</think>",
    "## Sky",
    "\n\nIt is **bl",
    "ue** 🌤 <script>window.ran=1</script>",
    " <img src=x onerror=window.ran=1>",
    " [click](javascript:window.ran=1)",
    "\n\n```html\n<p>a & b</p>\n",
    "```",
]


@pytest.fixture(scope="session")
def driver():
    if not (chromium.CHROMIUM and chromium.DRIVER):
        pytest.skip("chromium and chromedriver are not both on PATH")
    with chromium.start_chromium() as started:
        yield started


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    recitals = {"?": [*RECITAL, END], "!": [" again", " again"]}
    path = tmp_path_factory.mktemp("web") / "reciter.gguf"
    return write_reciter(path, recitals, TEMPLATE, CONTEXT)


@pytest.fixture(scope="session")
def server(driver, reciter):
    with serving(reciter, "-c", CONTEXT, "-t", 1) as running:
        if running.get("/libraries.js").status == 404:
            pytest.skip("the program was built without the page's JavaScript libraries")
        yield running


@pytest.fixture(scope="session")
def scripted_server(server):
    if SANITIZED:
        pytest.skip("this tests the page alone, which sanitizers do not change")
    with ScriptedServer(server.url) as scripted:
        yield scripted
        scripted.shutdown()


@pytest.fixture
def script(scripted_server):
    scripted_server.reset()
    return scripted_server


@pytest.fixture
def tab(driver):
    """An empty tab. A script error or a violation of the content policy fails the test."""
    page = chromium.Page(driver)
    page.emulate()
    yield page
    page.run("localStorage.clear(); sessionStorage.clear()")
    assert page.faults() == []


@pytest.fixture
def page(tab, script):
    """The real page, with scripted answers."""
    return tab.open(script.url)


@pytest.fixture
def downloads(driver, tmp_path):
    settings = {"behavior": "allow", "downloadPath": str(tmp_path)}
    driver.execute_cdp_cmd("Browser.setDownloadBehavior", settings)

    def downloaded(name):
        path = tmp_path / name
        chromium.until(lambda: path.exists() and path.stat().st_size)
        return path

    return downloaded
