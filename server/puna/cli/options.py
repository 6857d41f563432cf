"""A request's options, as `--option name=value` gives them."""

from typing import Any

from puna.errors import PunaError
from puna.options import PARAMETER_TYPES
from puna.store.modelfile.parameters import READERS


def read_options(assignments: list[str]) -> dict[str, Any]:
    options = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if name not in PARAMETER_TYPES:
            raise PunaError(
                f"--option: {name[:64]!r} is not an option; write one as rope_frequency_scale=0.5"
            )
        try:
            options[name] = READERS[PARAMETER_TYPES[name]](text)
        except ValueError as wanted:
            raise PunaError(f"--option: {name} must be {wanted}, not {text[:64]!r}") from None
    return options
