"""How a model's tokens become one vector or one score, as its GGUF tells it."""

from puna.store.gguf_header import MEAN_POOLING, RANK_POOLING, TEXT_POOLINGS, Header
from puna.worker.embedding_messages import EmbeddingSetup, Matrix

_LAST_TOKEN_POOLING = 3
POOLING_NAMES = {1: "mean", 2: "first token", 3: "last token", 4: "rank"}


def find_pooling(header: Header) -> tuple[EmbeddingSetup, list[str]]:
    """With a warning for each thing that the file lacks."""
    if header.is_reranker:
        template = header.text("tokenizer.chat_template.rerank")
        lack = missing_head(header)
        warnings = [f"This model cannot rank: {lack}."] if lack else []
        return EmbeddingSetup(RANK_POOLING, template, _segments(header)), warnings
    if header.pooling in TEXT_POOLINGS:
        return EmbeddingSetup(header.pooling), []
    if header.is_embedder:
        warning = "This GGUF names no pooling, so a text's vector is the mean of its tokens'."
        return EmbeddingSetup(MEAN_POOLING), [warning]
    warning = (
        "This model was not trained to embed, so a text's vector is only the state of its last "
        "token. An embedding model is faster, and gives better search results."
    )
    return EmbeddingSetup(_LAST_TOKEN_POOLING), [warning]


def _is_plain_bert(header: Header) -> bool:
    return header.architecture == header.text("tokenizer.ggml.model") == "bert"


def _segments(header: Header) -> tuple[Matrix, Matrix] | None:
    if not _is_plain_bert(header) or header.integer("split.count", 1) > 1:
        return None
    tokens, segments = _matrix(header, "token_embd.weight"), _matrix(header, "token_types.weight")
    return (tokens, segments) if tokens and segments else None


def _matrix(header: Header, name: str) -> Matrix | None:
    tensor = header.tensor(name)
    if not (tensor and len(tensor.shape) == 2 and tensor.shape[1] > 1):
        return None
    return Matrix(header.data_start + tensor.offset, tensor.shape[1], tensor.size, tensor.kind)


def missing_head(header: Header) -> str:
    """Why a reranker's scores would not be the model's own. Empty if they would."""
    if not (header.tensor("cls.weight") or header.tensor("cls.output.weight")):
        part = "its classifier (cls.*)"
    elif _is_plain_bert(header) and not header.tensor("cls.weight"):
        part = "BERT's pooler (cls.weight)"
    else:
        return ""
    return f"its GGUF lacks {part}; pull or create it from its safetensors, or get another GGUF"
