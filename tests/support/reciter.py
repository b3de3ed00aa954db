"""A model that says what it is told to: its layer adds nothing, so each token decides the next."""

import gguf
import numpy as np

from support import synthetic

END = "</s>"
WIDTH = 64
ANY = -1


def spelled_in_bytes(text):
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def in_distinct_pieces(text, least):
    """A recital of the text. From 3 characters on, no prompt is ever cut into such pieces."""
    pieces = []
    while text:
        size = least
        while size < len(text) and (text[:size] in pieces or len(text) - size < least):
            size += 1
        pieces.append(text[:size])
        text = text[size:]
    return [*pieces, END]


def write_reciter(path, recitals, template=None, context=512):
    """After a prompt that ends in a character of `recitals`, it says that character's tokens.

    The cue "" stands for every token that has no follower.
    A token can have only one follower. So a recital ends in END, or loops by repeating a token.
    """
    tokens = ["<unk>", "<s>", END, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    followers = {}
    for cue, recital in recitals.items():
        pieces = spelled_in_bytes(cue) + [piece.replace(" ", "▁") for piece in recital]
        tokens += [piece for piece in dict.fromkeys(pieces) if piece not in tokens]
        ids = [tokens.index(piece) for piece in pieces]
        followers.update(zip(ids, ids[1:], strict=False))
        if not cue:
            followers[ANY] = ids[0]
    shape = synthetic.Shape(1, WIDTH, WIDTH, 2, 1, len(tokens), context)
    weights = {
        name: np.full(size, len(size) == 1, np.float32)
        for name, _, size in synthetic.tensors(shape)
    }
    for axis, (token, following) in enumerate(followers.items()):
        rows = [i for i in range(len(tokens)) if i not in followers] if token == ANY else token
        weights["token_embd"][rows, axis], weights["output"][following, axis] = 1, 4

    writer = gguf.GGUFWriter(path, "llama")
    synthetic.add_settings(writer, shape)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (len(tokens) - 259))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    if template:
        writer.add_chat_template(template)
    for name, values in weights.items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
