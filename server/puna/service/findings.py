"""What a check has to say about a model."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Finding:
    is_fault: bool
    text: str
    instruction: str  # of the Modelfile, as "TEMPLATE" or "PARAMETER num_ctx"
    fix: str
