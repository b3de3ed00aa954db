"""Renders templates with our engine, and with jinja2 as transformers sets it up."""

import copy
import functools
import io
import json
import subprocess
from dataclasses import dataclass
from datetime import datetime

import jinja2.ext
import jinja2.sandbox

from support.program import HANG_SECONDS, probe


@dataclass
class Rendered:
    status: int
    peak_bytes: int
    text: str  # or the error
    marked: str  # the bytes that came from the variables


def render_all(templates, variables=None, limit=256 << 20):
    cases = json.dumps({"variables": variables or {}, "templates": templates}).encode()
    command = [probe("jinja_probe"), str(limit)]
    done = subprocess.run(command, input=cases, capture_output=True, timeout=HANG_SECONDS)
    assert done.returncode == 0, done.stderr.decode()
    stream, results = io.BytesIO(done.stdout), []
    for _ in templates:
        status, peak, length = map(int, stream.readline().split())
        text, marks = stream.read(length), stream.read(length)
        marked = bytes(byte for byte, mark in zip(text, marks, strict=True) if mark)
        results.append(Rendered(status, peak, text.decode(), marked.decode()))
    return results


def raise_exception(message):
    raise jinja2.TemplateError(message)


def to_json(x, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(x, ensure_ascii=ensure_ascii, **options)


def environment(sandbox):
    made = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols])
    made.filters["tojson"] = to_json
    made.globals["raise_exception"] = raise_exception
    made.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return made


ENVIRONMENT = environment(jinja2.sandbox.ImmutableSandboxedEnvironment)
MUTABLE_ENVIRONMENT = environment(jinja2.sandbox.SandboxedEnvironment)


@functools.lru_cache(maxsize=64)
def compiled(sandbox, template):
    return sandbox.from_string(template)


def reference(template, variables):
    """None where jinja2 fails, even in the sandbox that lets lists and dicts change."""
    for sandbox in (ENVIRONMENT, MUTABLE_ENVIRONMENT):
        try:
            return compiled(sandbox, template).render(copy.deepcopy(variables))
        except jinja2.sandbox.SecurityError:
            continue
        except Exception:
            break
    return None


def differences(templates, variables):
    """Each template on which the two disagree, with jinja2's output and ours."""
    found = []
    for template, ours in zip(templates, render_all(templates, variables), strict=True):
        expected = reference(template, variables)
        if expected != (ours.text if ours.status == 0 else None):
            found.append((template, expected, ours.text))
    return found
