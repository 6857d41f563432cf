"""Chooses the agent's model, and asks the server what it can do."""

import sys
from urllib.parse import quote

from rich.prompt import IntPrompt

from puna.cli.client import ApiClient, JsonReply
from puna.cli.launch.agents import Agent
from puna.cli.launch.setup import Target
from puna.cli.progress import pull_model, spinner, stderr_console
from puna.cli.terminal import print_stderr, print_warnings, warn
from puna.errors import NotFoundError, PunaError


def choose_model(client: ApiClient, agent: Agent) -> str:
    """Takes the only model that suits the agent. Of several, a person chooses one at a terminal."""
    needed = "tools" if agent.needs_tools else "completion"
    stored = client.get("/api/tags")["models"]
    names: list[str] = [each["name"] for each in stored if needed in each.get("capabilities", [])]
    if not names:
        ability = "call tools" if agent.needs_tools else "chat"
        raise PunaError(f"no stored model can {ability}; name one to pull with --model")
    if len(names) == 1:
        return names[0]
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise PunaError(f"name a model with --model: {', '.join(names)}")
    for number, name in enumerate(names, 1):
        print_stderr(f"{number:3}  {name}")
    numbers = [str(number + 1) for number in range(len(names))]
    question = IntPrompt("Model", console=stderr_console(), choices=numbers, show_choices=False)
    return names[question(default=1) - 1]


def find_target(client: ApiClient, url: str, model: str, agent: Agent, *, prepares: bool) -> Target:
    """With `prepares` the model is pulled and loaded, and its context is exact, not a forecast."""
    capabilities = _show(client, model, pulls=prepares).get("capabilities") or []
    if "completion" not in capabilities:
        raise PunaError(f"{model} cannot chat, so it cannot drive {agent.title}")
    if prepares:
        with spinner():
            print_warnings(client.call("/api/generate", model=model, stream=False))
    context_length = client.get(f"/v1/models/{quote(model)}").get("context_length")
    if not context_length:
        raise PunaError(
            f"the server does not say how much context {model} gets: "
            f"it is not Puna of this version, or `puna check {model}` will say why"
        )
    if agent.needs_tools and "tools" not in capabilities:
        warn(f"{model} does not support tools, which {agent.title} needs")
    if context_length < agent.least_context:
        warn(
            f"{model} gets a context of {context_length:,} tokens here, "
            f"and {agent.title} works poorly with less than {agent.least_context:,}"
        )
    sees, thinks = "vision" in capabilities, "thinking" in capabilities
    return Target(url, model, context_length, sees=sees, thinks=thinks)


def _show(client: ApiClient, model: str, *, pulls: bool) -> JsonReply:
    try:
        return client.call("/api/show", model=model)
    except NotFoundError:
        if not pulls:
            raise
    pull_model(client, model, insecure=False)
    return client.call("/api/show", model=model)
