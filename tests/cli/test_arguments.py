import re

import pytest
from support.cli import commands, flags_of
from support.program import ROOT, SANITIZED, snug


@pytest.mark.parametrize("command", commands())
def test_help_has_examples_and_the_manual_names_every_flag(command):
    text = snug("help", command).stdout
    assert text == snug(command, "--nonsense", "-h").stdout
    assert f"Examples:\n  snug {command}" in text
    assert max(map(len, text.splitlines())) <= 100
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    assert flags_of(command) <= set(re.findall(r"--?[a-z][\w-]*", manual))


def test_plan_takes_every_flag_of_run():
    assert {"--temp", "--logits", "--mem"} < flags_of("run") <= flags_of("plan")


def test_version():
    assert snug("--version").stdout == f"snug {snug('--version', '--json').json()['version']}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "give a command"),
        ("rnu m", "did you mean 'run'"),
        ("frobnicate", "see 'snug --help'"),
        ("-m m run", "a command comes first"),
        ("run -p x", "needs a model"),
        ("run m -m n", "two models"),
        ("run m hello", "after -p"),
        ("devices m", "unexpected argument 'm'"),
        ("run m --tmep 1", "did you mean '--temp'"),
        ("run m --topk 1", "did you mean '--top-k'"),
        ("convert m a.gguf -o b.gguf", "two outputs"),
        ("convert m a.gguf Q4_0", "unexpected argument 'Q4_0'; the type goes after --type"),
        ("convert m -", "name a file"),
        ("run m --memory 1G", "did you mean '--mem'"),
        ("run m -mem 1G", "did you mean '--mem'"),
        ("inspect m --temp 1", "--temp does not apply to 'inspect'"),
        ("perplexity m -n 1", "-n does not apply"),
        ("run m -n", "needs a value"),
        ("run m --ignore-eos=1", "takes no value"),
        ("run m -n 12x", "whole number"),
        ("run m -n 1.5", "whole number"),
        ("run m -n=", "whole number"),
        ("run m -c 4294967808", "from 0 to 2147483647"),
        ("run m -b 0", "from 1"),
        ("run m --seed 99999999999999999999", "whole number"),
        ("run m --temp nan", "a number"),
        ("run m --temp 0,7", "a number"),
        ("run m --temp -1", "from 0"),
        ("run m --top-p 95", "from 0 to 1"),
        ("run m --mem 8", "with a unit"),
        ("run m --mem 8X", "B, K, M, G or T"),
        ("run m --mem 1,5G", "a size"),
        ("run m --mem -1G", "a size"),
        ("run m --mem 1e3G", "a size"),
        ("run m --mem 0G", "between"),
        ("run m --mem 99999999999T", "between"),
        ("run m --mem 101%", "at most 100%"),
        ("run m -ctk q5_0", "f16|q8_0|q4_0"),
        ("run m --stop=", "some text"),
        ("run m -p x --tokens 1", "only one of"),
        ("run m --tokens 1 --no-bos", "used as given"),
        ("run m --tokens 1,,2", "ids such as"),
        ("run m --tokens 1,-2", "ids such as"),
        ("run m --tokens 4294967297", "ids such as"),
        ("run m -f missing.txt", "cannot open missing.txt"),
        ("run m -f .", "Is a directory"),
        ("run m -ngl 1.5", "a number of layers"),
        ("run m --device-record f", "does not apply"),
        ("run m --vram-budget 8X", "a size in"),
        ("run m --spill=", "the path of a folder"),
        ("run m --prompt-cache-size 1G", "needs a folder"),
        ("run m --prompt-cache d --prompt-cache-size 5%", "a size with a unit"),
        ("bench m --prompt-cache d", "does not apply"),
        ("bench m -p 0 -n 0", "nothing to time"),
    ],
)
def test_wrong_usage_is_explained(arguments, message):
    result = snug(*arguments.split(), status=2)
    assert message in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize("arguments", ["rnu m", "run m --bad 1", "run --mem 8 m"])
def test_wrong_usage_is_json_too(arguments):
    result = snug(*arguments.split(), "--json", status=2)
    assert result.json()["error"]["status"] == 2
    assert result.json()["error"]["message"] in result.stderr


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("8G", 8 << 30),
        ("8GiB", 8 << 30),
        ("8 gib", 8 << 30),
        ("512m", 512 << 20),
        ("1.5G", 3 << 29),
        ("8GB", 8 * 10**9),
        ("0.3gb", 3 * 10**8),
        ("2T", 2 << 40),
        ("123456789B", 123456789),
    ],
)
def test_sizes(model, size, expected):
    assert snug("plan", model, f"--mem={size}", "--json").json()["budget_bytes"] == expected


def test_a_percentage_is_of_what_is_available(model):
    limited = ["prlimit", f"--data={1 << 30}"] if not SANITIZED else []
    available = snug("devices", "--json", wrapper=limited).json()["available_bytes"]
    budget = snug("plan", model, "--mem", "25%", "--json", wrapper=limited).json()["budget_bytes"]
    assert budget == pytest.approx(available / 4, rel=0.3 if SANITIZED else 0.01)


def test_long_spellings_and_cpu_only_flags(model):
    flags = "--ctx-size=96 --batch-size 8 --threads=1 --cache-type-k Q8_0 --device none -ngl 0"
    plan = snug("plan", "--model", model, *flags.split(), "--json").json()
    chosen = [plan[key] for key in ("context", "batch", "threads", "cache_type_k", "cache_type_v")]
    assert chosen == [96, 8, 1, "q8_0", "f16"]


@pytest.mark.parametrize("batches", ["-b 64 -ub 8", "-ub 8 -b 64", "-ub 8", "-b 8 -ub 64"])
def test_a_command_line_of_llama_cpp(model, batches):
    flags = f"{batches} --ctx_size 96 -no-cnv --no-display-prompt"
    plan = snug("plan", model, *flags.split(), "--json").json()
    assert (plan["batch"], plan["context"]) == (8, 96)


def test_control_codes_in_arguments_are_spelled_out():
    result = snug("run", b"--\x1b[2J\xc2\x9b\xff\n", "--json", status=2)
    assert r"'--\x1b[2J\x9b\xff\x0a'" in result.stderr
    assert "--\x1b[2J\x9b\ufffd\n" in result.json()["error"]["message"]
