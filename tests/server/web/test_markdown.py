"""The page's Markdown, beside markdown-it and on text that is unfinished or hostile."""

import random
import re
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from support.browser import Page
from support.program import ROOT

ASSETS = ROOT / "src/server/assets.cmake"
RENDER = """
const [texts, streaming, step] = arguments;
return import('./markdown.js').then(({MarkdownView}) => Promise.all(texts.map(async (text) => {
    const view = new MarkdownView(document.createElement('div'));
    for (let n = step; step && n < text.length; n += step) await view.show(text.slice(0, n), true);
    await view.show(text, streaming);
    view.element.querySelectorAll('.code-head').forEach((head) => head.remove());
    return view.element.innerHTML;
})));"""

DOCUMENTS = [
    "# One\n## Two ##\ntext\n### *Three*\n\nUnderlined\n===\n\n#hashtag\n\n---\n\n* * *",
    "**bold** *it* __bold__ _it_ ***both*** ~~gone~~ **a *b* c** *a **b** c* *a**b**c* **a***b*",
    "snake_case_name, 2 * 3 * 4, a ** b, **open, ~5 to ~6, (*aside*), **Note:** text",
    "`a * b` and `` a ` b `` and `<b>` and `*not*` and a lone ` mark",
    r"\*plain\* \_x\_ \# a\\b &lt;b&gt; &amp; AT&T <div>as text</div>",
    '[a](https://example.org/x_(y)) [**b**](http://example.org/ "t") [c] <https://example.org/d>',
    "[mail](mailto:a@example.org) [[1]](https://example.org/1) [`x]`](https://example.org/)",
    "- a\n- b\n  - c\n    1. d\n    2. e\n  - f\n- g\n\nafter",
    "Steps:\n1. a\n\n   more\n\n2. b\n   ```sh\n   ls -l\n     x\n   ```\n3. c\n\n- other",
    "7. seven\n8. eight\n    - deep\n    - deeper\n\n* a\n\t* tabbed",
    "> quote\n> more\n>\n> - item\n>\n> > inner\n\nout",
    '```c\nint a; /* *b* */\n\n\tputs("<i>");\n```\ntext\n~~~\n```\n~~~\n````md\n```\nx\n```\n````',
    "Intro\n\n| a | b | c |\n|:--|:-:|--:|\n| 1 | **2** | `x\\|y` |\n| | 5 | 6 |\n\nend",
    "a | b\n--|--\n1 | 2\n\nnot | a table\n\n    indented\n    code\n\ntext\r\n\r\n# Windows\r\n",
    "Intro:\n- a\n- b\n---\n1. Make:\n   ```make\n   a:\n   \tb\n       b\n   ```",
]
FRAGMENTS = [
    *"*_`~[]()<>#|-\\!&\t\r a1",
    *["\n", "\n", "\n\n", "\n- ", "\n  ", "\n1. ", "\n> ", "**", "```", "\n```\n", "\n|-|-|\n"],
    *["\n===", "\n---", "\n$$\n", "](https://example.org/)", "https://example.org/", "word "],
    *["](javascript:x)", "](JaVaScRiPt:x)", "](<java\tscript:x>)", "](data:text/html,x)", "](//x)"],
    *["](javascript&#58;x)", "![", "<script>", "<img src=x onerror=x>", '" onclick="x', "<br>"],
]
TAGS = set(
    "a blockquote br code del div em h3 h4 h5 h6 hr input li ol p pre span strong table tbody td th"
    " thead tr ul math mi mn mo mover mrow mspace msub mtext".split()
)
ATTRIBUTES = set(
    "class dir display href mathvariant rel separator start stretchy tabindex target title".split()
)


class Outline(HTMLParser):
    """The structure and text of some HTML, without what is only for looks."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self.open = [], "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        self.elements.append((tag, given))
        name = {"s": "del"}.get(tag, tag)
        if given.get("class", "").startswith("level-"):
            name = f"h{given['class'][-1]}"
        if tag in ("div", "span") or (tag == "p" and self.open[-1:] == ["li"]):
            name = None
        alignment = re.search("center|right", given.get("class", "") + given.get("style", ""))
        details = [given.get("href"), given.get("start"), alignment and alignment[0]]
        if name:
            self.text += (
                "{" + " ".join([name, *(it for it in details if it not in (None, "1"))]) + ":"
            )
        if tag not in ("hr", "br", "input"):
            self.open.append(name)

    def handle_startendtag(self, tag, attributes):
        self.handle_starttag(tag, attributes)

    def handle_endtag(self, tag):
        if self.open.pop():
            self.text = self.text.rstrip("\n") + "}"

    def handle_data(self, data):
        if "pre" in self.open or data.strip("\n"):
            self.text += data if "pre" in self.open else data.strip("\n")


@pytest.fixture(scope="module")
def blank(driver, scripted_server):
    scripted_server.reset()
    return Page(driver).open(scripted_server.url)


@pytest.fixture
def render(blank):
    return lambda texts, streaming=False, step=0: blank.run(RENDER, texts, streaming, step)


def outlines(pages):
    return [Outline(html).text for html in pages]


def test_it_agrees_with_markdown_it(render):
    reference = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    assert outlines(render(DOCUMENTS)) == outlines(map(reference.render, DOCUMENTS))


def test_what_models_write_beyond_commonmark(render):
    expected = {
        "See https://example.org/a_b.": "{p:See {a https://example.org/a_b:https://example.org/a_b}.}",
        "![cat](https://example.org/c)": "{p:{a https://example.org/c:Image: cat}}",
        "1. a\n  - b": "{ol:{li:a{ul:{li:b}}}}",
        "- [x] a": "{ul:{li:{input:a}}",
        "**注意：**这里": "{p:{strong:注意：}这里}",
        "**注意:**这里": "{p:{strong:注意:}这里}",
        "1 < 2 **so** 2 > 1": "{p:1 < 2 {strong:so} 2 > 1}",
        "|a|\n|-|\n|b|\nc": "{table:{thead:{tr:{th:a}}}{tbody:{tr:{td:b}}}}{p:c}",
        "2*3*4": "{p:2*3*4}",
        "[a][1]\n\n[1]: x": "{p:[a][1]}{p:[1]: x}",
    }
    assert outlines(render(list(expected))) == list(expected.values())


def test_tex_becomes_mathml(render):
    x, power = "{math:{mrow:{mi:x}}}", "{math:{mrow:{msup:{mi:x}{mn:2}}}}"
    product = "{math:{mrow:{msub:{mi:a}{mn:1}}{mo:∗}{msub:{mi:b}{mn:2}}{mo:∗}}}"
    expected = {
        r"\(x\), $x$, $ x $, $$x$$, **$x^2$**": f"{{p:{x}, {x}, {x}, {x}, {{strong:{power}}}}}",
        "So\n\\[\na_1 * b_2 *\n\\]\nok": f"{{p:So}}{product}{{p:ok}}",
        "- $$\n  x^2\n  $$": f"{{ul:{{li:{power}}}}}",
        r"$\mathbb{R}\mathcal{A}$": "{p:{math:{mrow:{mi:ℝ}{mi:𝒜}}}}",
        "$$\n\\frac{\n$$": r"{pre:{code:\frac{}}",
    }
    assert outlines(render(list(expected))) == list(expected.values())


def test_prices_and_refused_tex_stay_text(render):
    texts = ["$5 and $10", "$5-$10", "5$ or 10$", "5 $ and 10 $", "US$5 ($)", "$HOME/$USER"]
    texts += [r"$\def\a{x}\a$", r"$\nonsense$", "$" + "{" * 99 + "x" + "}^2" * 99 + "$"]
    assert outlines(render(texts)) == [f"{{p:{text}}}" for text in texts]


def test_tex_cannot_link_load_or_style(render):
    commands = [r"\href{https://example.org/}{x}", r"\includegraphics{x}", r"\htmlStyle{top:0}{x}"]
    commands += [r"\pmb{x}", r"\fcolorbox{red}{red}{x}", r"\text{<img src=x>}"]
    for html in render([f"${command}$" for command in commands]):
        elements = Outline(html).elements
        assert "math" in dict(elements)
        assert all(tag in ("p", "span") or tag.startswith("m") for tag, _ in elements)
        assert not {name for _, found in elements for name in found} & {"href", "src", "style"}


def test_code_is_highlighted_in_every_embedded_language(render):
    listed = re.search(r"set\(highlighted_languages([^)]*)\)", ASSETS.read_text())[1].split()
    code = '# a\n-- b\n$ c\n<d e="f">&amp;</span> {"g": 1} /* h */'
    pages = render([f"```{language}\n{code}\n```" for language in [*listed, "unknown"]])
    assert outlines(pages) == [f"{{pre:{{code:{code}}}}}"] * len(pages)
    assert ["hljs-" in html for html in pages] == [True] * len(listed) + [False]


def test_unfinished_text_looks_finished(render):
    expected = {
        "a **b *c": "{p:a {strong:b {em:c}}}",
        "a **": "{p:a }",
        "a **b*": "{p:a {strong:b}}",
        "run `ls -": "{p:run {code:ls -}}",
        "[docs](https://exam": "{p:docs}",
        "```c\nint a;\n``": "{pre:{code:int a;}}",
        "1. a\n   ```c\n   int a;": "{ol:{li:a{pre:{code:int a;}}}}",
        "**a\n\nb": "{p:**a}{p:b}",
    }
    assert outlines(render(list(expected), streaming=True)) == list(expected.values())


def test_random_text_is_safe_and_the_same_in_pieces(render):
    rng = random.Random(7)
    texts = DOCUMENTS + ["".join(rng.choices(FRAGMENTS, k=40)) for _ in range(200)]
    whole = render(texts)
    assert render(texts, step=1) == whole
    elements = [element for html in whole for element in Outline(html).elements]
    assert {tag for tag, _ in elements} <= TAGS
    assert {name for _, attributes in elements for name in attributes} <= ATTRIBUTES
    addresses = [attributes["href"] for tag, attributes in elements if tag == "a"]
    assert len(addresses) > 50
    assert all(address.startswith(("https://", "http://", "mailto:")) for address in addresses)


def test_hostile_text_stays_shallow(blank):
    units = ["*a ", "*a _b ", "[", "[a](", "[a](<", '[a](b "', "`a``", ">", "- ", " ", "a|", "# "]
    units += ["<https://", "http://)", "\\", "![[", "**a*"]
    script = """
    const depth = (element) => [...element.children].reduce((most, it) =>
        Math.max(most, 1 + depth(it)), 0);
    return import('./markdown.js').then(async ({MarkdownView}) => {
        const text = arguments[0].repeat(40000 / arguments[0].length) + 'a' + '* '.repeat(1000);
        const view = new MarkdownView(document.createElement('div'));
        await view.show(`${text}\\n${text}`, true);
        return depth(view.element);
    });"""
    assert all(0 < blank.run(script, unit) < 100 for unit in units)


def test_text_that_takes_too_long_stays_plain_and_the_page_runs_on(blank):
    script = """return import('./markdown.js').then(async ({MarkdownView}) => {
        const [view, next] = [0, 1].map(() => new MarkdownView(document.createElement('div')));
        const start = '**a**\\n\\nb\\n\\nc\\n\\n';
        await view.show(start, true);
        let ticks = 0;
        const timer = setInterval(() => ticks++, 10);
        await Promise.all([view.show(start + arguments[0]), next.show('**d**')]);
        clearInterval(timer);
        return [view.element.innerHTML, next.element.innerHTML, ticks];
    });"""
    slow = ("[a](" + " " * 15000 + "b c\n\n") * 200
    html, next_html, ticks = blank.run(script, slow)
    assert html.startswith('<p dir="auto"><strong>a</strong></p><p class="plain"')
    assert re.sub("<[^>]*>", "", html) == "ab\n\nc\n\n" + slow
    assert "<strong>d</strong>" in next_html and ticks > 10


def test_very_long_blocks_are_cut_and_stay_whole(render):
    words, emoji, code = "word " * 7000 + "end", "a" + "🌤" * 9000, "x = 1\n" * 6000 + "end"
    pages = render([words, emoji, f"```py\n{code}\n```"])
    assert [html.count('class="stretch"') for html in pages] == [3, 2, 3]
    assert [re.sub("<[^>]*>", "", html) for html in pages] == [words, emoji, code]


def test_final_blocks_are_not_parsed_again(blank):
    script = """return import('./markdown.js').then(async ({MarkdownView}) => {
        const view = new MarkdownView(document.createElement('div'));
        let text = '', most = 0;
        for (let i = 0; i < 1000; i++) {
            await view.show((text += `Line **${i}**\\n\\n`), true);
            most = Math.max(most, text.length - view.finalLength);
        }
        return [view.element.children.length, most];
    });"""
    blocks, reread = blank.run(script)
    assert blocks == 1000 and reread < 50
