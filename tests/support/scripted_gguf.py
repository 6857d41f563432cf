"""Write a tiny, real GGUF model that always gives the same reply.

The model is a one-layer llama whose attention and feed-forward weights are zero, so each token
depends on the one before it alone. It loads in any llama.cpp server in milliseconds, which makes
tool calls, thinking, split characters, endless output and NaN logits testable end to end.

    write_model("hi.gguf", ["Hello", ",", " world"])
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import gguf
import numpy as np

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
UNK, BOS, EOS = 0, 1, 2


def write_model(
    path: str | Path,
    reply: Sequence[str | int],
    *,
    then: Literal["eos", "repeat", "nan"] = "eos",
    chat_template: str | None = CHATML,
    control_tokens: Sequence[str] = ("<|im_start|>", "<|im_end|>"),
    added_tokens: Sequence[str] = (),
    words: Sequence[str] = (),
    context_length: int = 2048,
) -> Path:
    """Write a model that answers any prompt with `reply`, one token per item.

    An item is a piece of text, one of `control_tokens`, or one raw byte given as an int. Items
    must differ from each other, and the prompt must not end with one. `then` is what follows.
    `words` are more pieces of text, with which a prompt has fewer tokens than bytes.
    """
    if len(set(reply)) != len(reply):
        raise ValueError("the pieces of a reply must differ from each other")
    kinds = vocabulary([*reply, *words], control_tokens, added_tokens)
    tokens = list(kinds)
    script = [tokens.index(_spelling(piece)) for piece in reply]

    # Dimension 0 stands for every token outside the script, dimension i for its i-th token.
    width = 64 * (len(script) // 64 + 1)
    embedding = np.zeros((len(tokens), width), np.float32)
    embedding[:, 0] = 1
    embedding[script] = np.eye(width, dtype=np.float32)[1 : len(script) + 1]
    output = np.zeros_like(embedding)
    for state, successor in enumerate([*script, script[0] if then == "repeat" else EOS]):
        output[successor, state] = 5
    if then == "nan":
        embedding[script[-1]] = np.nan

    writer = start_gguf(path, "llama", kinds, context_length)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(width // 64)
    writer.add_head_count_kv(width // 64)
    writer.add_layer_norm_rms_eps(1e-5)
    if chat_template is not None:
        writer.add_chat_template(chat_template)

    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((width, width), np.float32))
    return finish_gguf(writer)


def vocabulary(pieces=(), control_tokens=(), added_tokens=()):
    """The kind of each token, in order. Any text is read one token a byte."""
    kinds = {"<unk>": gguf.TokenType.UNKNOWN}
    kinds |= dict.fromkeys(("<s>", "</s>", *control_tokens), gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(added_tokens, gguf.TokenType.USER_DEFINED)
    kinds |= {_spelling(byte): gguf.TokenType.BYTE for byte in range(256)}
    for piece in (" ", *pieces):
        kinds.setdefault(_spelling(piece), gguf.TokenType.NORMAL)
    return kinds


def start_gguf(path, architecture, kinds, context_length=2048, *, space_prefix=False):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(context_length)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * len(kinds))
    writer.add_unk_token_id(UNK)
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(space_prefix)
    return writer


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(writer.path)


def _spelling(piece: str | int) -> str:
    """Spell a piece as a SentencePiece vocabulary does."""
    return f"<0x{piece:02X}>" if isinstance(piece, int) else piece.replace(" ", "\u2581")
