"""Model names: `[host/][namespace/]model[:tag]`."""

import re
from dataclasses import dataclass

from puna.errors import BadRequestError

DEFAULT_HOST = "registry.ollama.ai"
DEFAULT_NAMESPACE = "library"
DEFAULT_TAG = "latest"

# Each part becomes a path component, and none of these can be "..", or hold a separator.
_WORD = r"\w[\w.-]{0,79}"
_NAME = re.compile(
    r"(?:(?:(?:https?://)?(?P<host>\w[\w.:-]{0,349})/)?(?P<namespace>\w[\w-]{0,79})/)?"
    rf"(?P<model>{_WORD})(?::(?P<tag>{_WORD}))?",
    re.ASCII,
)
_HIDDEN = re.compile(r"llamacpp:[0-9a-f]{64}")


@dataclass(frozen=True, slots=True)
class ModelName:
    host: str
    namespace: str
    model: str
    tag: str

    @classmethod
    def parse(cls, text: str) -> "ModelName":
        if not text:
            raise BadRequestError("model is required")
        match = _NAME.fullmatch(text)
        if not match:
            raise BadRequestError(
                f"invalid model name {text[:100]!r}: it must be [host/][namespace/]model[:tag], "
                "in letters, digits, '_', '-' and '.', with at most 80 in a part"
            )
        return cls(
            match["host"] or DEFAULT_HOST,
            match["namespace"] or DEFAULT_NAMESPACE,
            match["model"],
            match["tag"] or DEFAULT_TAG,
        )

    @property
    def parts(self) -> tuple[str, str, str, str]:
        return (self.host, self.namespace, self.model, self.tag)

    @property
    def folded(self) -> "ModelName":
        """The name in lower case, which is equal for all of its spellings."""
        return ModelName(*(part.lower() for part in self.parts))

    @property
    def is_valid(self) -> bool:
        return bool(_NAME.fullmatch("{}/{}/{}:{}".format(*self.parts)))

    @property
    def is_hidden(self) -> bool:
        """Ollama 0.40 keeps each model that it has converted under such a name."""
        return self.model == "llamacpp" and bool(_HIDDEN.fullmatch(str(self)))

    def __str__(self) -> str:
        """The name as lists show it: without the default host and namespace, always with a tag."""
        short = f"{self.model}:{self.tag}"
        if self.host.lower() != DEFAULT_HOST:
            return f"{self.host}/{self.namespace}/{short}"
        return short if self.namespace.lower() == DEFAULT_NAMESPACE else f"{self.namespace}/{short}"
