"""The Jinja engine against jinja2."""

import os
import random

import pytest
from support.jinja import differences, reference, render_all

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore:invalid escape")

SCALE = 20 if os.environ.get("SNUG_SLOW_TESTS") == "1" else 1
VARIABLES = {
    "s": ' Héllo, wörld\'s "end"\n\tx\U0001f600 ',
    "w": "straße ΟΔΟΣ İx-y(z a_b",
    "lines": "a\r\nb\n\n c\u2028d\x1c\x00\x7f\xa0\u200d\n",
    "n": 7,
    "x": -2.5,
    "z": None,
    "xs": [3, 1, 2, 1],
    "ws": ["b", "A", "a", "C"],
    "d": {"b": 1, "A": [1.0, None, True], "items": "it's", "c": {"e": 1e-7, "f": {}}},
    "ms": [
        {"role": "user", "n": 2, "f": {"name": "g"}},
        {"role": "Tool", "n": 1},
        {"role": "user", "n": 1, "f": {"name": "h"}},
    ],
}

STATEMENTS = r"""
{% for m in ms %}{{ loop.index }}{{ loop.index0 }}{{ loop.revindex }}{{ loop.revindex0 }}{% endfor %}
{% for i in xs %}{{ loop.first }}{{ loop.last }}{{ loop.length }}{{ loop|length }}{% endfor %}
{% for i in xs if i > 1 %}{{ loop.previtem }}<{{ i }}>{{ loop.nextitem }}{{ loop.last }}{% endfor %}
{% for i in xs %}{{ loop.cycle('a', 'b') }}{{ loop.changed(i > 1) }}{% endfor %}
{% for i in [] %}a{% else %}b{% endfor %}{% for i in missing %}a{% else %}c{% endfor %}
{% for i in xs %}{% if i == 1 %}{% continue %}{% elif i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}
{% for i in xs %}{% break %}{% else %}else{% endfor %}
{% for i in xs %}{% for j in [] %}{% else %}{% break %}{% endfor %}{{ i }}{% endfor %}
{% for i in xs %}{% set outer = loop %}{% for j in 'ab' %}{{ outer.index }}{{ j }}{% endfor %}{% endfor %}
{% set ns = namespace(a=0) %}{% for i in xs if ns.a < 4 %}{% set ns.a = ns.a + i %}{{ i }}{% endfor %}
{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{% for (a, b), c in [((1, 2), 3)] %}{{ b }}{% endfor %}
{% for a, b in [(1, 2, 3)] %}{% endfor %}
{% for a in z %}{% endfor %}
{% for a in 1, 2, %}{{ a }}{% endfor %}
{% for i in [[1, [2]], 3] recursive %}{{ loop.depth }}{{ loop(i) if i is iterable else i }}{% endfor %}
{% set a = 1 %}{% for i in xs %}{{ a }}{% set a = i %}{{ a }}{% endfor %}{{ a }}{{ i }}
{% for i in xs %}{% if i == 3 %}{% set a = 1 %}{% endif %}[{{ a }}]{% endfor %}
{% if n %}{% set a = 1 %}{% endif %}{{ a }}{% set a, b = 2, 3 %}{{ a }}{{ b }}{% set c = 1, %}{{ c }}
{% set a %} x{{ n }}{% set b = 1 %}{% endset %}{{ a }}{{ b }}{% set a | trim | upper %} y {% endset %}{{ a }}
{% set ns = namespace({'a': 1}, b=2) %}{% set ns.a, ns.c = 3, 4 %}{{ ns }}{{ ns['b'] }}{{ ns.q }}
{% set ns = namespace() %}{% set ns.t %}a{% endset %}{{ ns.t }}
{% set d.a = 1 %}
{% set a = 'x' ~ n %}{% set b = a + 'y' %}{% set c = a + 'z' %}{{ a }}{{ b }}{{ c }}
{% set a = xs + [0] %}{% set b = a + [1] %}{% set c = a + [a] %}{{ a }}{{ b }}{{ c }}{{ xs }}
{% macro f(a, b=2, c=a) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ f() }}{{ f(1) }}{{ f(1, c=4) }}{{ f.name }}
{% macro f(a) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, 2, k=3) }}{{ f(*xs, **d.c) }}{{ f(a=1) }}
{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}
{% macro f(a) %}{% endmacro %}{{ f(b=2) }}
{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}
{% macro f(k) %}{{ k }}{{ f(k - 1) if k }}{% endmacro %}{{ f(50) | length }}{{ f(1) + 'x' }}
{% macro f() %}{{ g() }}{{ a }}{{ i }}{% endmacro %}{% macro g() %}g{% endmacro %}{% set a = 1 %}{% for i in xs %}{{ f() }}{% endfor %}
{% macro f() %}{% set n = n + 1 %}{{ n }}{% endmacro %}{{ f() }}{{ n }}
{% macro f(a) %}<{{ caller(a, 2) }}>{% endmacro %}{% call(p, q) f(1) %}{{ p }}{{ q }}{{ n }}{% endcall %}
{% macro f() %}{{ caller is defined }}{% endmacro %}{{ f() }}{% call f() %}{% endcall %}
{% filter upper | replace('A', 'b') %}a{{ ws }}{% endfilter %}
{% with a = 1, n = 2, b = n %}{{ a }}{{ n }}{{ b }}{% set c = 1 %}{% endwith %}{{ a }}{{ c }}
{% block a %}b{% endblock a %}{% autoescape false %}{{ '<' }}{% endautoescape %}{% print 1 %}
{% set c = cycler(1, 2) %}{{ c.next() }}{{ c.current }}{{ c.next() }}{{ c.next() }}{{ c.reset() }}{{ c.current }}
{% set j = joiner('|') %}{% for i in xs %}{{ j() }}{{ i }}{% endfor %}
{% set g = xs | select('odd') %}{{ g | first }}{{ g | list }}{{ g | list }}{{ 1 if g }}
{% if false %}{{ n | no_such_filter }}{{ n is no_such_test }}{% endif %}a
{{ n | no_such_filter }}
{{ raise_exception('no') }}
{{ strftime_now('%Y %%%z') }}
{{ xs.append(1) }}
{{ d.update({}) }}
{% set a = [] %}{% set b = a %}{% set c = a + [] %}{% set e = a[:] %}{{ a.append(1) }}{{ b }}{{ c }}{{ e }}{{ b is sameas a }}
{% set ns = namespace(q=[]) %}{% for i in xs %}{{ ns.q.append(i) }}{% endfor %}{{ ns.q.pop(0) }}{{ ns.q }}
{% macro f(a) %}{{ a.append(0) }}{% endmacro %}{% for i in xs %}{{ f(ws) }}{{ f([i]) }}{% endfor %}{{ ws }}
{% for m in ms %}{{ m.setdefault('k', []).append(m.pop('n')) }}{% endfor %}{{ ms }}{{ d.A.reverse() }}{{ d | tojson }}
{% for b in xs | batch(3) %}{{ b.append(0) }}{{ b }}{% endfor %}{% for b in xs | slice(3) %}{{ b.pop() }}{{ b }}{% endfor %}
{% for k, g in ms | groupby('role') %}{{ g.clear() }}{{ g }}{% endfor %}{{ xs + [xs.pop()] }}
{{ (1, 2).append(3) }}
{{ range(3).pop() }}
{{ s.__class__ }}{{ xs.append is defined }}{{ d.pop is defined }}{{ d.items is callable }}{{ d['items'] }}
{{ {'a': {'b': 1}} }}{{ {1: 2, 1.0: 3, none: (), 'k': (1,),} }}{{ [[1, 2]].0.1 }}{{ 'a' "b" }}
{{ '\x41\u00e9\U0001F600\101\a\q\'\\' }}{{ "}}" }}{{ 1_000 }}{{ 0x1F }}{{ 0b11 }}{{ 0o17 }}{{ 1e3 }}{{ 1.5E-2 }}
{{ [1e15, 1e16, 0.0001, 0.00001, 0.1 + 0.2, -0.0, 1 / 3, 123456789.125, 5e-324, 1.7976931348623157e308] }}
{{ 1 < 2 < 3 }}{{ 3 > 2 > 2 }}{{ not 1 == 2 }}{{ 1 not in xs }}{{ n is not odd }}{{ 2 ** 3 ** 2 }}{{ -n | abs }}
{{ 1 if 0 else 2 if 0 else 3 }}{{ (1 if 0) is undefined }}{{ 1 ~ 2 * 3 }}{{ n is divisibleby 7 and n is in [7] }}
{{ '<' | safe + '<' }}{{ '<' + '<' | safe }}{{ '<' | safe ~ '<' }}{{ s | e | e }}{{ s | e | forceescape }}
{{ '%s|%5s|%-5s|%.2s|%r|%d|%+05d|%x|%#o|%.2f|%10.3e|%g|%%' % (z, 'é', 1, w, s, x, n, 255, 8, x, x, 1e-5) }}
{{ '%(b)s %(items)r' % d }}{{ '%s' | format(xs) }}{{ '%(a)s' | format(a=1) }}
{{ '{} {!r:>9} {:*^6} {:05d} {:,} {:+.2f} {:#b} {:.1%} {:{}} {{}}'.format(z, 'a', 'é', -n, 1234567, x, 5, x, 1, 3) }}
{{ '{1}{0[1]}{k.b}{k[c]}{2:.3}{3:.3}'.format(xs, 2, 2.0, 1 / 3, k=d) }}{{ '{b}'.format_map(d) }}
{{ range(3) }}{{ range(5, 0, -2) }}{{ range(5, 0, -2) | list }}{{ dict([(1, 2)], a=1) }}{{ d.keys() }}{{ d.items() }}
{{ range(100001) }}
{% for g in ms | groupby('role') %}{{ g.grouper }}{{ g.list | length }}{% endfor %}
{% if n %}
{% endif %}
{% if n %}{% endfor %}
{% do xs.append(1) %}
{% include 'other' %}
{% break %}
{{ n
{{ (n }}
{{ 'a }}
{{ n n }}
{{ }}
{# a
{% raw %}a
""".strip().splitlines()  # noqa: E501

OPERANDS = [
    *VARIABLES,
    *["missing", "0", "1", "-3", "2.0", "true", "false", "''", "'a'", "'l'", "' 1_2 '", "'4.5'"],
    *["[]", "{}", "(1, 'a')", "[[2], [1, 0]]", "range(3)", "d.c.keys()"],
]
FILTERS = """
abs attr('b') batch(3)|list batch(3,0)|list capitalize center(30) center(31) count default('q')
d('q',true) dictsort dictsort(true) dictsort(reverse=true) dictsort(by='value') e first float
float(1) groupby('role') groupby('f.name',default='?') indent indent(2,true) indent('>',blank=true)
int int(5,16) items|list join join('-',attribute='role') last length list lower map('upper')|list
map(attribute='f.name',default=0)|list map('replace','a','b')|list map(attribute=0)|list max
max(true) min min(attribute='n') reject|list reject('odd')|list rejectattr('f')|list
replace('l','L') replace('','.',3) reverse|list round round(1,'ceil') round(0,'floor') round(-1)
select|list select('>',1)|list select('string')|list selectattr('role','eq','user')|list
slice(3)|list
selectattr('role','in',['Tool'])|list slice(3,0)|list sort sort(true) sort(case_sensitive=true)
sort(attribute='n,role') string sum sum('n',1) title tojson tojson(indent=2) tojson(true)
tojson(indent=0) tojson(sort_keys=true,separators=(',',':')) trim trim('\\x20a')
truncate(9,leeway=0)
truncate(9,true,'!',0) unique|list unique(attribute='role')|list upper urlencode wordcount
"""
TESTS = """
defined undefined none boolean true false integer float number string mapping sequence iterable
callable lower upper odd even divisibleby(2) sameas(none) sameas(true) eq(1) ne('a') lt(2) ge(2.0)
in(xs) escaped
"""
METHODS = """
strip() lstrip('\\x20H') rstrip() split() split(none,1) split('l') rsplit('l',1) rsplit(maxsplit=2)
split('') splitlines() splitlines(true) partition('l') rpartition('l') rpartition('?') find('l',5)
startswith('a') startswith(('q','s')) endswith('\\n') startswith('H',1) endswith('',99) rfind('l')
find('',3,2) index('l') index(1) rindex('a') count('l') count('') count(1) replace('l','',1)
removeprefix('st') removesuffix('b') join(ws) ljust(5,'é') rjust(5) center(6,'*') zfill(6) lower()
upper() title() capitalize() swapcase() casefold() islower() isupper() istitle() isalpha() isalnum()
isdigit() isspace() isascii() isprintable() get('b') get('q',1) keys()|list values()|list copy()
"""
SUBSCRIPTS = "[0] [-1] [9] [-30] ['b'] [none] [1:] [:-1] [::-1] [5:1:-2] [-99:99:3] [3:1] .b .b.q"
OPERATORS = [*"+ - * / // % ** ~ == != < <= > >= in and or".split(), "not in"]
# Where Python has a complex number, a long integer or an order of sets.
STATED_ERRORS = [
    "not a finite real",
    "number is too large",
    "dict_keys and dict_keys have no order",
]
SUFFIXES = [
    *(f"|{name}" for name in FILTERS.split()),
    *(f" is {name}" for name in TESTS.split()),
    *(f".{name}" for name in METHODS.split()),
    *SUBSCRIPTS.split(),
]


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice(OPERANDS)
    inner = random_expression(rng, depth - 1)
    if rng.random() < 0.7:
        return f"({inner}){rng.choice(SUFFIXES)}"
    other = random_expression(rng, rng.randrange(depth))
    return f"({inner}) {rng.choice(OPERATORS)} ({other})"


def expression_differences(expressions):
    # Through a variable, because jinja2 folds constants by rules of its own.
    templates = [f"{{% set result = {text} %}}{{{{ [result] }}}}" for text in expressions]
    found = differences(templates, VARIABLES)
    return [case for case in found if not any(error in case[2] for error in STATED_ERRORS)]


def test_statements():
    assert differences(STATEMENTS, VARIABLES) == []


def test_every_filter_test_and_method():
    rng = random.Random(1)
    subjects = ["s", "w", "lines", "x", "xs", "ws", "d", "ms", "missing"]
    everything = [f"({subject}){suffix}" for suffix in SUFFIXES for subject in OPERANDS]
    usual = [f"{subject}{suffix}" for suffix in SUFFIXES for subject in subjects]
    assert expression_differences(everything if SCALE > 1 else rng.sample(usual, 800)) == []


def test_random_expressions():
    rng = random.Random(2)
    expressions = [random_expression(rng, rng.choice([1, 1, 2, 3])) for _ in range(500 * SCALE)]
    assert expression_differences(expressions) == []


def test_methods_that_change_lists_and_dicts():
    rng = random.Random(5)
    lists, dicts = ["xs", "ws", "a", "b"], ["d", "d.c", "o"]
    of_lists = """append(n) append([s]) extend(xs) extend('ab') extend(d.c) insert(1,x) insert(-9,0)
    insert(9,1) insert(-1,2) pop() pop(0) pop(1) pop(-2) remove(1) clear() reverse() sort()
    sort(reverse=true)""".split()
    of_dicts = """update(k=xs) update({'b':2},e=3) update([(1,2)]) pop('b') pop('e',0) popitem()
    setdefault('b') setdefault('k',a) clear()""".split()
    bindings = """a=xs a=ws[1:] a=xs+[1] a=b.copy() b=a b=a|list b=a[:-1] b=a*1 b=xs|sort o=d
    o=d.copy() o=dict(o)""".split()

    def step():
        if rng.random() < 0.3:
            return f"{{% set {rng.choice(bindings)} %}}"
        names, methods = (lists, of_lists) if rng.random() < 0.7 else (dicts, of_dicts)
        return f"{{{{ {rng.choice(names)}.{rng.choice(methods)} }}}}"

    start, end = "{% set a, b, o = [], [2, 1], {} %}", "{{ [xs, ws, a, b, d, o] }}"
    templates = [start + "".join(step() for _ in range(6)) + end for _ in range(400 * SCALE)]
    assert differences(templates, VARIABLES) == []


def test_lists_and_dicts_that_hold_themselves_are_collected():
    cycles = "{% set a = [v ~ i] %}{% set o = {'a': a} %}{% set _ = a.extend([a, o]) %}"
    kept = "{% set _ = queue.append([v ~ i]) %}{% set _ = queue.pop(0) and queue.reverse() %}"
    template = f"{{% set queue = [0] %}}{{% for i in range(5000) %}}{cycles}{kept}{{% endfor %}}"
    [rendered] = render_all([template + "{{ queue[0][0][-5:] }}"], {"v": "x" * 1000}, 2 << 20)
    assert rendered.text == "x4999"


def test_white_space_around_tags():
    rng = random.Random(3)
    texts = ["", "", " ", "\n", "\n\n", "  \n  ", "\r\n\t", "a", " a ", "\n a", "\xa0", "{", "\r"]

    def tag(opening, inside, closing):
        signs = ["", "", "-", "+"]
        last = rng.choice(signs[:3] if closing == "}}" else signs)
        return f"{rng.choice(texts)}{opening}{rng.choice(signs)} {inside} {last}{closing}"

    def piece():
        return rng.choice(
            [
                lambda: tag("{{", "1", "}}"),
                lambda: tag("{#", "c", "#}"),
                lambda: tag("{%", "if 1", "%}") + piece() + tag("{%", "endif", "%}"),
                lambda: rng.choice(["{% raw %}", " {%- raw -%}"]) + tag("{%", "endraw", "%}"),
            ]
        )()

    templates = [piece() + piece() + rng.choice(texts) for _ in range(400 * SCALE)]
    assert differences(templates, {}) == []


@pytest.mark.parametrize(
    ("template", "marked"),
    [
        ("<{{ v }}>", " a<|b|>\n"),
        ("{{ ('<' + v + '>')[1:4] }}{{ ('<' ~ v) | trim }}", " a< a<|b|>"),
        ("{{ [v, 'x'] | tojson }}{{ [v | trim, 'x'] }}", " a<|b|>\\na<|b|>"),
        ("{{ v.split('|') | join('|') | upper }}", " A<B>\n"),
        ("{{ '%s.' % v[2:4] }}{{ '{}.'.format(v[4:7]) }}", "<|b|>"),
        ("{{ 'x_y' | replace('_', v[2]) }}{{ v | replace('b', 'c') | trim }}", "<a<||>"),
        ("{% macro f(a) %}.{{ a }}{% endmacro %}{% for c in f(v)[3:] %}{{ c }},{% endfor %}", None),
        ("{% for key in o %}{{ key | e }}.{% endfor %}", "&lt;"),
    ],
)
def test_marks_follow_the_bytes(template, marked):
    variables = {"v": " a<|b|>\n", "o": {"<": 1}}
    [rendered] = render_all([template], variables)
    assert rendered.text == reference(template, variables)
    assert rendered.marked == (marked or "<|b|>\n")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("a\n\n{{ a.b.c }}", "line 3: 'a' is undefined"),
        ("{{ 1 +\n'a' }}", "line 1: '+' does not apply to values of types int and str"),
        ("\r\n{% if 1 %}\r\n{{ raise_exception('Roles!') }}{% endif %}", "line 3: Roles!"),
        ("\n{% for a in b %}\n\n", "line 2: this block has no 'endfor'"),
        ("{#\n#}{% do 1 %}", "line 2: chat templates have no tag 'do'"),
        ("{{ 2 ** 64 }}", "line 1: a number is too large"),
    ],
)
def test_errors_give_the_line(template, message):
    assert render_all([template])[0].text == message


def repeated(times, statement, start):
    loop = f"{{% for i in range({times}) %}}{{% set ns.v = {statement} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(v={start}) %}}{loop}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{{ -1 in r }}{% endfor %}", "50000000 steps"),
        ("{{ [1] * 10 ** 15 }}", "50000000 steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "1000 levels"),
        ("{% for a in 'a' recursive %}{{ loop(a) }}{% endfor %}", "1000 levels"),
        ("{{ 1" + " + 1" * 5000 + " }}", "1000 levels"),
        ("{% set ns = namespace() %}{% set ns.a = ns %}{{ ns }}", "1000 levels"),
        (repeated(5000, "[ns.v]", "[]") + "{{ ns.v | tojson }}", "1000 levels"),
        (repeated(5000, "[ns.v]", "[]") + "{{ ns.v < ns.v[0] }}", "1000 levels"),
        ("{% set a = [] %}{{ a.append(a) }}{{ a | tojson }}", "1000 levels"),
        ("{% set a = {} %}{{ a.update(k=a) }}{{ a == a.copy() }}", "1000 levels"),
        (repeated(99, "ns.v.extend(ns.v) or ns.v", "[1]"), "not enough memory"),
        (repeated(99999, "ns.v.insert(0, i) or ns.v", "[]"), "50000000 steps"),
        ("{{ ('{0:' * 5000).format(1) }}", "1000 levels"),
        ("{{ 'a' * 10 ** 12 }}", "64.0 MiB of text"),
        ("{{ '%999999999999s' % 1 }}", "64.0 MiB of text"),
        (repeated(99, "ns.v + ns.v", "'a'"), "not enough memory"),
        (repeated(99, "ns.v + ns.v", "[1]"), "not enough memory"),
        ("{{ " + "(" * 5000 + " }}", "a bracket in it stays open"),
        ("{{ " + "[" * 5000 + "]" * 5000 + " }}", "deeper than 200"),
        ("{{ " + "-" * 5000 + "1 }}", "deeper than 200"),
        ("{% if 1 %}" * 5000, "deeper than 200"),
        ("a" * (1 << 20) + "a", "the limit is 1.0 MiB"),
    ],
    ids=lambda text: text[:24],
)
def test_limits(template, message):
    [rendered] = render_all([template], limit=16 << 20)
    assert rendered.status != 0 and message in rendered.text


@pytest.mark.parametrize(
    "statement", ["ns.v + piece", "piece + ns.v", "(ns.v ~ '.' ~ piece[1:]) | trim"]
)
def test_building_a_string_in_a_loop_takes_linear_memory(statement):
    template = repeated(400, statement, "''") + "{{ ns.v | length }}"
    [rendered] = render_all([template], {"piece": "x" * 1000})
    assert rendered.text == "400000"
    assert rendered.peak_bytes < 8 * 400_000


def test_running_out_of_memory_anywhere_is_clean():
    template = "".join(line for line in STATEMENTS[:12] if reference(line, VARIABLES) is not None)
    [whole] = render_all([template], VARIABLES)
    results = [
        render_all([template], VARIABLES, limit)[0] for limit in range(0, whole.peak_bytes, 4001)
    ]
    assert {result.status for result in results} <= {0, 3}
    assert {result.text for result in results if result.status == 0} <= {whole.text}


def test_damaged_templates_fail_cleanly():
    rng = random.Random(4)

    def damaged(line):
        at = rng.randrange(len(line))
        return line[:at] + rng.choice(["", rng.choice(line)]) + line[at + rng.randrange(4) :]

    templates = [damaged(rng.choice(STATEMENTS)) for _ in range(3000 * SCALE)]
    for rendered in render_all(templates, VARIABLES):
        assert rendered.status == 0 or rendered.text.startswith("line ")
