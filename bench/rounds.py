"""Times many pieces of work on one model in alternating rounds, in as few launches as will do."""

import statistics
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path

from compare import NOISE, summarize
from engines import Engine, Flags, Peer, Rates, Row, RunError, Work, words

# The best value of these depends on the weights' type, so they are tried on every model.
REPACKING = ("-rtr", "--repack")
# A peer below this share of the fastest peer's speed runs no further rounds.
CONTENDER = 0.75
# Flags for a longer context than this are tried on one of this length.
LONGEST_TRIAL = 2048


@dataclass
class Entry:
    """What one engine has done on one model."""

    engine: Engine
    flags: dict[Work, Flags] = field(default_factory=dict)  # of the work that it still runs
    rates: dict[Work, list[float]] = field(default_factory=lambda: defaultdict(list))
    notes: dict[Work, Row] = field(default_factory=lambda: defaultdict(dict))

    def time(self, model: Path, flags: dict[Work, Flags]) -> Rates:
        """Work that fails gets a rate of 0 and a note."""
        launches: dict[Hashable, list[Work]] = defaultdict(list)
        for work, chosen in flags.items():
            launches[self.engine.launch_for(work), *sorted(chosen.items())].append(work)
        rates: Rates = {}
        for works in launches.values():
            try:
                rates |= self.engine.measure_together(model, works, flags[works[0]])
            except RunError as failure:
                for work in works:
                    rates[work], self.notes[work]["error"] = 0, str(failure)
        return rates


def trial_of(work: Work) -> Work:
    return replace(
        work, prompt=min(work.prompt, LONGEST_TRIAL), depth=min(work.depth, LONGEST_TRIAL)
    )


class Rounds:
    def __init__(self, engines: list[Engine], snug_flags: Flags) -> None:
        self.engines, self.snug_flags = engines, snug_flags
        # A peer's other flags are searched once for each architecture.
        self.settled: dict[Hashable, Flags] = {}

    def choices(self, peer: Peer, architecture: str, work: Work) -> dict[str, list[str]]:
        choices = peer.choices(work)
        if "moe" in architecture and "-muge" in peer.known_flags:
            choices["-muge"] = ["0", "1"]
        settled = self.settled.get((peer.name, architecture, work.label))
        if work.via != "bench":  # Deep and quantised caches need flash attention, the default.
            settled = {flag: values[0] for flag, values in choices.items()}
        return {
            flag: [settled[flag]] if settled and flag not in REPACKING else values
            for flag, values in choices.items()
        }

    def search(self, entry: Entry, model: Path, architecture: str, works: list[Work]) -> Rates:
        """Tries one change at a time on all the work at once. Returns the best rates seen."""
        peer = entry.engine
        assert isinstance(peer, Peer)
        choices = {work: self.choices(peer, architecture, work) for work in works}
        usual = {w: {flag: values[0] for flag, values in choices[w].items()} for w in works}

        def time(flags: dict[Work, Flags]) -> Rates:
            rates = entry.time(model, {trial_of(work): flags[work] for work in flags})
            return {work: rates[trial_of(work)] for work in flags}

        best, rates = dict(usual), time(usual)
        changes = [(f, v) for w in works for f, values in choices[w].items() for v in values[1:]]
        for flag, value in sorted(dict.fromkeys(changes), key=lambda c: c[0] not in REPACKING):
            if flag not in REPACKING and not any(rates.values()):
                break  # It cannot load this model.
            trial = {w: best[w] | {flag: value} for w in works if value in choices[w].get(flag, [])}
            gains = {w: rate for w, rate in time(trial).items() if rate > NOISE * rates[w]}
            if flag not in REPACKING:  # This choice will be kept, so it has to win twice.
                rates |= time({work: best[work] for work in gains})
                again = time({work: trial[work] for work in gains})
                gains = {work: rate for work, rate in again.items() if rate > NOISE * rates[work]}
            rates |= gains
            best |= {work: trial[work] for work in gains}
        for work in works:
            entry.notes[work] = entry.notes[trial_of(work)].copy()
            if rates[work]:
                entry.notes[work].pop("error", None)
                entry.flags[work] = best[work]
                self.settled.setdefault((peer.name, architecture, work.label), best[work])
        return rates

    def first_round(self, entry: Entry, model: Path, architecture: str, works: list[Work]) -> Rates:
        works = [work for work in works if entry.engine.can_do(work)]
        if isinstance(entry.engine, Peer):
            rates = self.search(entry, model, architecture, works)
            return {work: rate for work, rate in rates.items() if rate}
        flags = self.snug_flags if entry.engine.name == "snug" else {}
        entry.flags = dict.fromkeys(works, flags)
        return entry.time(model, entry.flags)

    def run(self, model: Path, architecture: str, works: list[Work], rounds: int) -> list[Row]:
        """Returns a row for each piece of work. The search for flags is the first round."""
        entries = [Entry(engine) for engine in self.engines]
        firsts = [self.first_round(entry, model, architecture, works) for entry in entries]
        for entry, rates in zip(entries, firsts, strict=True):
            for work, flags in entry.flags.items():
                entry.notes[work]["flags"] = " ".join(words(flags))
            if entry is not entries[0]:
                for work, rate in rates.items():
                    if rate < CONTENDER * max(other.get(work, 0) for other in firsts[1:]):
                        entry.notes[work]["dropped"] = True
                        del entry.flags[work]
            if isinstance(entry.engine, Peer):  # A shortened trial is no sample.
                rates = {work: rate for work, rate in rates.items() if trial_of(work) == work}
                rates |= entry.time(model, {w: f for w, f in entry.flags.items() if w not in rates})
            record(entry, rates)
        for index in range(1, rounds):
            for entry in entries[:: -1 if index % 2 else 1]:
                record(entry, entry.time(model, entry.flags))
        for engine in self.engines:
            engine.release()
        return [row_of(entries, model, work) for work in works]


def record(entry: Entry, rates: Rates) -> None:
    for work, rate in rates.items():
        if rate:
            entry.rates[work].append(rate)
            entry.notes[work].pop("error", None)
        else:
            entry.rates.pop(work, None)
            entry.flags.pop(work, None)


def row_of(entries: list[Entry], model: Path, work: Work) -> Row:
    outcomes = {entry.engine.name: entry.notes[work] for entry in entries if entry.notes[work]}
    rates = {entry.engine.name: entry.rates[work] for entry in entries if entry.rates[work]}
    skipped = {name: outcomes.pop(name) for name in [*outcomes] if name not in (*rates, "snug")}
    for name in [name for name in rates if outcomes[name].get("dropped")]:
        outcomes[name]["median"] = statistics.median(rates.pop(name))
    return summarize(model, work, outcomes, rates) | {"skipped": skipped}
