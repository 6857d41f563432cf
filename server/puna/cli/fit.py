"""The part of `puna check` that says whether a model fits, where it goes, and its context."""

from puna.cli import formats
from puna.cli.client import JsonReply
from puna.cli.models import describe_placement


def fit_rows(fit: JsonReply) -> dict[str, str]:
    trained = f"{fit['trained_context']} trained"
    if fit["fits"] is False:
        return {"Fits": "no", "Context": trained}
    context = f"{fit['context_length']} tokens usable, {trained}"
    if fit["fits"] is None:
        return {"Fits": "not known until a node of the cluster loads it", "Context": context}
    placement, free = fit["placement"], {gpu["name"]: gpu["free"] for gpu in fit["gpus"]}
    uses = [(gpu["name"], gpu["size"], free[gpu["name"]]) for gpu in placement["gpus"]]
    uses.append(("RAM", fit["ram"], fit["free_ram"]))
    parts = [
        f"{formats.size(size)} of {formats.size(room)} in {where}" for where, size, room in uses
    ]
    places = [describe_placement(fit)]
    if on_cpu := placement["layers"] - placement["gpu_layers"]:
        places.append(f"{on_cpu}/{placement['layers']} layers on the CPU")
    if fit["context_in_place"] < fit["context_length"] and placement["gpus"]:
        context += f"; beyond {fit['context_in_place']}, weights move to make room"
    return {
        "Fits": f"yes, with {', and '.join(parts)}",
        "Placement": ", ".join(filter(None, places)),
        "Context": context,
    }


def fit_findings(fit: JsonReply) -> list[JsonReply]:
    def finding(text: str, instruction: str, fix: str, *, is_fault: bool = False) -> JsonReply:
        return {"is_fault": is_fault, "text": text, "instruction": instruction, "fix": fix}

    smaller = "name a smaller model or quantisation"
    if fit["fits"] is False:
        return [finding(f"It cannot be loaded: {fit['reason']}", "FROM", "", is_fault=True)]
    findings = [finding(text, "FROM", smaller) for text in fit["warnings"]]
    if (length := fit["context_length"]) < fit["wanted_context"]:
        text = f"Memory holds {length} of the {fit['wanted_context']} tokens that it could have."
        findings.append(finding(text, "FROM", f"{smaller}, for a longer context"))
    return findings
