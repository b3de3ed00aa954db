"""What logits cannot show: the op list does no needless work and holds nothing twice."""

import subprocess
from dataclasses import replace

from support import synthetic, tiny_families
from support.program import probe


def op_list(path):
    done = subprocess.run([probe("op_list"), path], capture_output=True, check=True, text=True)
    return [line.split() for line in done.stdout.splitlines()]


def test_only_output_rows_pass_the_last_attention(tmp_path):
    ops = op_list(synthetic.write_gguf(tmp_path / "tiny.gguf", hollow=True))
    kinds = [op[0] for op in ops]
    first = kinds.index("keep")
    assert kinds[first - 1 : first + 3] == ["attention", "keep", "keep", "matmul"]
    assert "attention" not in kinds[first:]
    assert [op[1] for op in ops] == ["all"] * first + ["outputs"] * (len(ops) - first)
    assert kinds.count("angles") == 1


def test_products_of_one_input_are_neighbours(tmp_path):
    ops = op_list(synthetic.write_gguf(tmp_path / "tiny.gguf", hollow=True))
    text = " ".join(op[2].split(".")[2] if "blk." in op[-1] else "-" for op in ops)
    assert text.count("attn_q attn_k attn_v") == text.count("ffn_gate ffn_up") == 2


def test_a_tied_head_is_the_embedding_matrix(tmp_path):
    ops = op_list(synthetic.write_folder(tmp_path, replace(synthetic.TINY, tied=True)))
    assert ops[0][2] == ops[-1][2] == "model.embed_tokens.weight#0"


def test_only_output_rows_pass_a_last_layer_that_is_recurrent(tmp_path):
    ops = op_list(tiny_families.write(tmp_path / "tiny.gguf", "qwen35moe", layers=3, experts=2))
    kinds = [op[0] for op in ops]
    first = kinds.index("keep")
    assert kinds[first - 1] == "delta"
    assert [op[1] for op in ops] == ["all"] * first + ["outputs"] * (len(ops) - first)


def test_layers_that_borrow_a_cache_see_only_output_rows(tmp_path):
    ops = op_list(tiny_families.write(tmp_path / "tiny.gguf", "gemma4"))
    assert [op[1] for op in ops if op[0] == "attention"] == ["all", "all", "outputs", "outputs"]
