#!/usr/bin/env python3
"""Measures how far Snug and llama.cpp stray from a model's f32 logits on the same quantised files,
as the mean KL divergence on real text. Example:

  bench/quality.py HuggingFaceTB/SmolLM2-135M-Instruct FOLDER --llama-cpp llama.cpp/build/bin

FOLDER keeps the text, the f32 model and its logits, the quantised files and llama.cpp's results, so
a second run only measures Snug. Use one folder for each model. Needs `make build-tests`.
"""

import argparse
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from compare import ROOT, listed, positive, run
from numpy.typing import NDArray

Array = NDArray[Any]

PLAIN_TYPES = "BF16 Q8_0 Q6_K Q5_K_M Q4_K_M Q4_0 IQ4_XS MXFP4 Q3_K_M Q2_K".split()
GRID_TYPES = "IQ3_XXS IQ2_XS IQ1_S".split()
CONTEXT = 512
# Prose, reference text, C and Python. The scored text takes the start of each, and the importance
# matrix what follows.
SOURCES = """docs/guide/3-memory.md src/sampling/sampler.c LICENSE bench/cgroup.py
    docs/internals/architecture.md src/base/arena.c docs/guide/4-chat-and-serving.md
    src/server/web/store.js docs/reference/chat.md tests/chat/test_requests.py""".split()
EXCERPT = 900
SUPER_BLOCK = 256


def widen(source: Path, target: Path) -> None:
    """Pads a Llama with zeros until its rows are whole blocks of 256, without changing its logits.
    llama-quantize would otherwise put other types in place of the K and IQ ones."""
    reader = gguf.GGUFReader(source)
    settings = {name: field.contents() for name, field in reader.fields.items()}
    width, heads = settings["llama.embedding_length"], settings["llama.attention.head_count"]
    kv_heads = settings["llama.attention.head_count_kv"]
    head = settings.get("llama.attention.key_length", width // heads)

    def round_up(size: int, step: int = SUPER_BLOCK) -> int:
        return -(-size // step) * step

    group = heads // kv_heads
    wide, ffn = round_up(width), round_up(settings["llama.feed_forward_length"])
    kv_heads = round_up(kv_heads, SUPER_BLOCK // math.gcd(SUPER_BLOCK, group * head))
    settings["llama.embedding_length"], settings["llama.feed_forward_length"] = wide, ffn
    settings["llama.attention.head_count"] = group * kv_heads
    settings["llama.attention.head_count_kv"] = kv_heads
    settings["llama.attention.layer_norm_rms_epsilon"] *= width / wide
    for name in ("key_length", "value_length"):
        settings.pop(f"llama.attention.{name}", None)
    writer = gguf.GGUFWriter(target, "llama")
    for name, field in reader.fields.items():
        if name in settings and not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, settings[name], field.types[0], field.types[-1])
    writer.add_key_length(head)
    writer.add_value_length(head)
    queries, keys = group * kv_heads * head, kv_heads * head
    sizes = {"attn_q": (queries, wide), "attn_k": (keys, wide), "attn_v": (keys, wide)}
    sizes |= {"attn_output": (wide, queries), "ffn_down": (wide, ffn)}
    sizes |= {"ffn_gate": (ffn, wide), "ffn_up": (ffn, wide)}
    for tensor in reader.tensors:
        role, values = tensor.name.split(".")[-2], tensor.data
        if role.endswith("norm"):  # The zeros lower the mean square.
            values = np.pad(values * np.float32(math.sqrt(width / wide)), (0, wide - width))
        elif values.ndim == 2:
            rows, columns = sizes.get(role, (len(values), wide))
            values = np.pad(values, [(0, rows - len(values)), (0, columns - values.shape[1])])
        writer.add_tensor(tensor.name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_stored_logits(path: Path) -> tuple[Array, Array]:
    """llama-perplexity's chunks, and its log-probabilities for their second halves."""
    context, vocabulary, chunks = (int(n) for n in np.fromfile(path, "<i4", 3, offset=8))
    tokens = np.fromfile(path, "<i4", chunks * context, offset=20).reshape(chunks, context)
    row = [("scale", "<f4"), ("least", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)]
    rows = np.fromfile(path, row, offset=20 + tokens.nbytes).reshape(chunks, -1)
    steps = rows["steps"][..., :vocabulary]
    return tokens, rows["least"][..., None] + rows["scale"][..., None] * steps


def snug_rows(probe: Path, model: Path, tokens: Array, step: int, *options: object) -> Array:
    """Snug's log-probabilities for the same tokens. `step` is 1 to decode them, or 0 for the
    prefill. `options` go to the probe."""
    first = tokens.shape[1] // 2 + 1

    def chunk(ids: Array) -> Array:
        command = [str(word) for word in (probe, *options, model, first, step, *ids[:-1])]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
        logits = np.frombuffer(done.stdout, "<f4").reshape(len(ids) - first, -1)
        logits = logits - logits.max(-1, keepdims=True)
        return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))

    return np.stack([chunk(ids) for ids in tokens])


class Truth:
    """The f32 model's log-probabilities within e^-12 of each row's likeliest, since llama.cpp
    stores none below e^-16."""

    def __init__(self, rows: Array) -> None:
        self.places = np.flatnonzero(rows > rows.max(-1, keepdims=True) - 12)
        self.values = rows.ravel()[self.places].astype(np.float64)
        self.rows = self.places // rows.shape[-1]

    def divergences(self, rows: Array) -> Array:
        """One for each token. No term is negative, so leaving some out biases neither side."""
        other = rows.ravel()[self.places].astype(np.float64)
        terms = np.exp(self.values) * (self.values - other - 1) + np.exp(other)
        return np.bincount(self.rows, terms)


def ratio_of(ours: Array, theirs: Array) -> tuple[float, float]:
    """The ratio of the means, and its standard error from the differences token by token."""
    ratio = ours.mean() / theirs.mean()
    return ratio, (ours - ratio * theirs).std() / theirs.mean() / math.sqrt(len(ours))


class Folder:
    """Makes each file when it is first asked for."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        arguments.folder.mkdir(parents=True, exist_ok=True)

    def file(self, name: str, make: Callable[[Path], object]) -> Path:
        path: Path = self.arguments.folder / name
        if not path.exists():
            print(f"Making {path}", file=sys.stderr, flush=True)
            unfinished = path.with_name(f"unfinished-{name}")
            make(unfinished)
            unfinished.rename(path)
        return path

    def llama_cpp(self, name: str) -> Path:
        if not self.arguments.llama_cpp:
            sys.exit(f"this needs {name}: give --llama-cpp")
        return Path(self.arguments.llama_cpp / name)

    def text(self, name: str, start: int, end: int) -> Path:
        def make(path: Path) -> None:
            excerpts = (source.read_text()[start:end] for source in self.arguments.text)
            path.write_text("\n\n".join(excerpts))

        return self.file(name, make)

    def original(self) -> Path:
        def make(path: Path) -> None:
            path.unlink(missing_ok=True)
            run(self.arguments.snug, "convert", self.arguments.model, path, "--type", "F32")
            width = gguf.GGUFReader(path).get_field("llama.embedding_length")
            if width and width.contents() % SUPER_BLOCK:
                narrow = path.rename(path.with_name("narrow.gguf"))
                widen(narrow, path)
                narrow.unlink()

        return self.file("F32.gguf", make)

    def evaluate(self, program: str, model: Path, text: Path, *flags: object) -> None:
        threads = ["-t", self.arguments.threads] if self.arguments.threads else []
        sizes = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", self.arguments.chunks, *threads]
        run(self.llama_cpp(program), "-m", model, "-f", text, *sizes, *flags)

    def importance(self) -> Path:
        def make(path: Path) -> None:
            text = self.text("calibration.txt", EXCERPT, 3 * EXCERPT)
            self.evaluate("llama-imatrix", self.original(), text, "--no-ppl", "-o", path)

        return self.file("imatrix.gguf", make)

    def quantized(self, name: str) -> Path:
        def make(path: Path) -> None:
            flags: list[object] = []
            if name.startswith(("IQ1", "IQ2", "IQ3")):
                flags = ["--imatrix", self.importance()]
            elif name == "MXFP4":  # Its mix is meant for experts, and leaves the rest in Q8_0.
                flags = ["--pure", "--token-embedding-type", "q8_0"]
            mix = "MXFP4_MOE" if name == "MXFP4" else name
            threads = [self.arguments.threads] if self.arguments.threads else []
            run(self.llama_cpp("llama-quantize"), *flags, self.original(), path, mix, *threads)

        return self.file(f"{name}.gguf", make)

    def store_logits(self, model: Path, path: Path, *flags: object) -> None:
        text = self.text("text.txt", 0, EXCERPT)
        self.evaluate("llama-perplexity", model, text, "--kl-divergence-base", path, *flags)

    def reference(self) -> tuple[Array, Array]:
        exact = "-ctk f32 -ctv f32 -fa off".split()
        path = self.file("F32.logits", lambda out: self.store_logits(self.original(), out, *exact))
        return read_stored_logits(path)

    def their_divergences(self, name: str, truth: Truth) -> Array:
        def make(path: Path) -> None:
            self.store_logits(self.quantized(name), path)
            np.save(path, truth.divergences(read_stored_logits(path)[1]))

        return np.asarray(np.load(self.file(f"{name}-llama.cpp.npy", make)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="anything that `snug convert` takes")
    add("folder", type=Path)
    add("--llama-cpp", type=Path, help="has llama-quantize, llama-perplexity and llama-imatrix")
    add("--snug", type=Path, default=ROOT / "build/snug", help="default: build/snug")
    add("--type", type=listed, default=PLAIN_TYPES + GRID_TYPES, help="llama-quantize's names")
    add("--path", choices=["prefill", "decode"], help="default: both")
    add("--kernels", help="Snug's kernel set")
    add("--cache", choices=["f16", "q8_0", "q4_0"], help="Snug's KV cache; llama.cpp keeps f16")
    add("--text", nargs="+", type=Path, default=[ROOT / name for name in SOURCES])
    add("--chunks", type=positive, default=4, help=f"of {CONTEXT} tokens (default: 4)")
    add("-t", "--threads", type=positive, help="default: the usable cores")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    probe = arguments.snug.parent / "tests/text_logits"
    if not probe.exists():
        sys.exit(f"{probe} is missing: run make build-tests")
    given = {"--kernels": arguments.kernels, "--cache": arguments.cache, "-t": arguments.threads}
    options = [word for flag, value in given.items() if value for word in (flag, value)]
    paths = [arguments.path] if arguments.path else ["prefill", "decode"]
    folder = Folder(arguments)
    tokens, rows = folder.reference()
    truth = Truth(rows)
    print(f"Mean KL divergence from f32 over {rows[..., 0].size} tokens, and Snug's ratio")
    print(f"{'Type':<8} {'llama.cpp':>10}", *(f"{path:>10} {'':<13}" for path in paths))
    for name in arguments.type:
        theirs = folder.their_divergences(name, truth)
        cells = [f"{name:<8} {theirs.mean():>10.6f}"]
        for path in paths:
            ours = snug_rows(probe, folder.quantized(name), tokens, int(path == "decode"), *options)
            divergences = truth.divergences(ours)
            ratio, error = ratio_of(divergences, theirs)
            cells.append(f"{divergences.mean():>10.6f} {ratio:.3f} ± {error:.3f}")
        print(*cells, flush=True)


if __name__ == "__main__":
    main()
