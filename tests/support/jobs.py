"""Talks to the probe that drives a session's jobs."""

import itertools
import json
import os
import subprocess

from support.program import probe

END_TOKEN, STOP_STRING, MAX_TOKENS, CONTEXT_FULL, CANCELLED = range(5)
FRESH_SCOPES = itertools.count(1000)


class Session:
    def __init__(
        self,
        model,
        sequences=1,
        cache=0,
        draft=0,
        context=512,
        devices="none",
        env=None,
        spills=True,
        cache_type="f16",
        drafter=None,
    ):
        # The default drafter goes by measured times, so the steps that a job takes would vary.
        drafter = drafter or ("suffix" if draft else "none")
        settings = [model, devices, context, sequences, cache, draft, cache_type, drafter]
        settings += [] if spills else ["none"]
        self.child = subprocess.Popen(
            [probe("jobs"), *map(str, settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.communicate(timeout=60)
        assert self.child.returncode == 0

    def ask(self, *words):
        print(*words, file=self.child.stdin, flush=True)
        return json.loads(self.child.stdout.readline())

    def start(self, name, prompt, most=8, temperature=0, scope=0):
        """Whether the job was admitted."""
        answer = self.ask("start", name, scope, most, temperature, *prompt)
        assert answer["status"] == 0
        return bool(answer["admitted"])

    def step(self):
        return self.ask("step", 0)

    def end(self, name):
        result = self.ask("end", name)
        assert result["status"] == 0
        return result

    def finish(self):
        while self.step()["worked"]:
            pass

    def generate(self, prompt, *settings, **named):
        assert self.start(0, prompt, *settings, **named)
        self.finish()
        return self.end(0)

    def cold(self, prompt, *settings, **named):
        """Generates in a cache scope that no other prompt has."""
        result = self.generate(prompt, *settings, scope=next(FRESH_SCOPES), **named)
        assert result["reused"] == 0
        return result
