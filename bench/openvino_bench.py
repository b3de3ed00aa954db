"""Times openvino-genai for engines.py, under a Python that has that package.

  openvino_bench.py MODEL THREADS

Each line of input, `prompt N` or `decode N`, is answered by a line with tokens a second.
"""

import sys
import tempfile

import numpy as np
import openvino
import openvino_genai


def main() -> None:
    threads = int(sys.argv[2])
    # It cannot read every GGUF vocabulary, and token ids need none.
    with tempfile.TemporaryDirectory() as empty:
        tokenizer = openvino_genai.Tokenizer(empty)
    pipeline = openvino_genai.LLMPipeline(
        sys.argv[1], tokenizer, "CPU", INFERENCE_NUM_THREADS=threads
    )
    rng = np.random.default_rng(0)

    def generate(prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
        """The seconds to the first token, and for each later one."""
        tokens = openvino.Tensor(rng.integers(3, 256, (1, prompt_tokens)))
        settings = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        settings.set_eos_token_id(2)
        metrics = pipeline.generate(tokens, settings).perf_metrics
        return metrics.get_ttft().mean / 1000, metrics.get_tpot().mean / 1000

    warmed = set()
    for line in sys.stdin:
        kind, count = line.split()[0], int(line.split()[1])
        sizes = (count, 1) if kind == "prompt" else (1, count + 1)
        if sizes not in warmed:  # Kernels are compiled for each shape when it is first met.
            generate(*sizes)
            warmed.add(sizes)
        first, later = generate(*sizes)
        print(count / first if kind == "prompt" else 1 / later, flush=True)


if __name__ == "__main__":
    main()
