"""Known faults of published GGUFs that a change of metadata at load mends."""

from dataclasses import dataclass

from puna.store.gguf_header import Header

_LLAMA3_END_OF_TEXT, _LLAMA3_END_OF_TURN = 128001, 128009


@dataclass(frozen=True, slots=True)
class Repair:
    key: str
    value: int | str
    warning: str


def find_repairs(header: Header) -> list[Repair]:
    """Early Llama 3 files split text wrongly, and do not know the token that ends a turn."""
    if header.architecture != "llama":
        return []
    token = header.items("tokenizer.ggml.tokens", _LLAMA3_END_OF_TURN, _LLAMA3_END_OF_TURN + 1)
    if token != ["<|eot_id|>"]:
        return []
    repairs = []
    is_bpe = header.text("tokenizer.ggml.model") == "gpt2"
    if is_bpe and header.text("tokenizer.ggml.pre") in ("", "default"):
        warning = "This Llama 3 GGUF names no pre-tokenizer; Puna repaired it to llama-bpe."
        repairs.append(Repair("tokenizer.ggml.pre", "llama-bpe", warning))
    key = "tokenizer.ggml.eos_token_id"
    if header.integer(key, _LLAMA3_END_OF_TEXT) == _LLAMA3_END_OF_TEXT:
        warning = (
            "This Llama 3 GGUF does not end turns with its EOS; Puna repaired it to <|eot_id|>."
        )
        repairs.append(Repair(key, _LLAMA3_END_OF_TURN, warning))
    return repairs
