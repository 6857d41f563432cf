"""Gives a template those of a request's `chat_template_kwargs` that it has a use for."""

import json
import re
from typing import Any

from puna.catalog.model import Model
from puna.chat.templates import TemplateChoices
from puna.errors import BadRequestError
from puna.service.inference.templating import Templating

# These reach a template through `think`, so that they need no template learned for them.
_THINKING_SWITCHES = frozenset({"enable_thinking", "reasoning_effort"})
_OWN_VARIABLES = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})
_MAX_NAMES_IN_WARNING = 16


async def choices_with_switches(
    switches: dict[str, Any], model: Model, templating: Templating
) -> TemplateChoices:
    """A template's abilities and its reply's format may depend on them, so it is learned anew."""
    plain = await templating.choices(model)
    if not switches:
        return plain
    is_usable = not plain.usual.fallback_warning
    names = set(re.findall(r"\w+", f"{model.recipe.template} {model.header.chat_template}"))
    names -= _OWN_VARIABLES | (_THINKING_SWITCHES if is_usable else set())
    if not (used := {name: switches[name] for name in sorted(switches.keys() & names)}):
        return plain
    choices = await templating.choices(model, json.dumps(used))
    usual = choices.usual
    if is_usable and (usual.traits.error or usual.template.source != plain.usual.template.source):
        reason = usual.traits.error or usual.reason
        raise BadRequestError(f"chat_template_kwargs: the template fails with them: {reason}")
    return choices


def unused_switches(asked: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Return a warning if there are any."""
    names = sorted(asked.keys() - given.keys() - _THINKING_SWITCHES)[:_MAX_NAMES_IN_WARNING]
    listed = ", ".join(repr(name[:64]) for name in names)
    return [f"The template has no use for these chat_template_kwargs: {listed}."] * bool(names)
