"""`puna show`."""

from typing import Any


def summary(shown: dict[str, Any]) -> str:
    details, info = shown["details"], shown["model_info"]
    family = info.get("general.architecture", details["family"])
    facts = {
        "architecture": family,
        "parameters": details["parameter_size"],
        "context length": info.get(f"{family}.context_length"),
        "embedding length": info.get(f"{family}.embedding_length"),
        "quantization": details["quantization_level"],
        "template": shown.get("template_source"),
    }
    sections = {
        "Model": [f"{name:<20}{value}" for name, value in facts.items() if value],
        "Capabilities": shown["capabilities"],
        "Parameters": shown.get("parameters", "").splitlines(),
        "System": shown.get("system", "").splitlines(),
        "Warnings": shown.get("warnings", []),
    }
    return "\n\n".join(
        "\n    ".join([f"  {title}", *lines]) for title, lines in sections.items() if lines
    )
