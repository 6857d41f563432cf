"""Finds the agent and the model, then becomes the agent, or prints how it would."""

import os
import shlex
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

from puna.cli.client import connect
from puna.cli.launch.agents import AGENTS, Agent
from puna.cli.launch.setup import Setup, without_secrets
from puna.cli.launch.target import choose_model, find_target
from puna.cli.terminal import printable
from puna.config import ClientSettings, is_loopback, load_client_settings
from puna.errors import PunaError
from puna.util.disk import atomic_file_in

_NO_KEY = "puna"  # Agents insist on a key, and a server without one takes any.
# The agents' own installers use these folders of the home, and a shell may not search them yet.
_INSTALL_FOLDERS = (".local/bin", ".claude/local", ".opencode/bin", ".npm-global/bin")


def launch_agent(name: str, model: str, arguments: list[str], *, only_prints: bool) -> None:
    program = name.lower()
    if not (agent := AGENTS.get(program)):
        raise PunaError(f"there is no agent {name!r}; choose one of {', '.join(AGENTS)}")
    path = program if only_prints else _find_program(program, agent)
    own = agent.read_replaced_settings()
    settings = load_client_settings()
    with connect(settings) as client:
        model = model or choose_model(client, agent)
        target = find_target(client, settings.address.url, model, agent, prepares=not only_prints)
    setup = agent.set_up(target, without_secrets(own) if only_prints else own)
    setup = replace(setup, variables=setup.variables | _proxy_exceptions(target.url))
    command = [path, *setup.flags, *arguments]
    if only_prints:
        print(printable(_as_script(setup, command, settings)))
    else:
        _become(setup, command, settings.api_key or _NO_KEY)


def _find_program(program: str, agent: Agent) -> str:
    folders = os.pathsep.join(str(Path.home() / folder) for folder in _INSTALL_FOLDERS)
    if path := shutil.which(program) or shutil.which(program, path=folders):
        return path
    raise PunaError(f"{agent.title} is not installed; install it with `{agent.install_command}`")


def _proxy_exceptions(url: str) -> dict[str, str]:
    """A proxy cannot reach this machine's loopback, and would be sent the key and the prompts."""
    host = urlsplit(url).hostname or ""
    proxies = getproxies_environment()
    exceptions = proxies.pop("no", "")
    if not (proxies and is_loopback(host)) or exceptions == "*":
        return {}
    return dict.fromkeys(("NO_PROXY", "no_proxy"), f"{exceptions},{host}".lstrip(","))


def _become(setup: Setup, command: list[str], key: str) -> NoReturn:
    """The agent replaces this process, so the terminal, signals and exit code are its own."""
    for file in setup.files:
        file.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_file_in(file.path.parent) as written:
            written.write(file.text.encode())
            written.publish(file.path)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    sys.stdout.flush()
    variables = os.environ | setup.variables | dict.fromkeys(setup.key_variables, key)
    os.execve(command[0], command, variables)


def _as_script(setup: Setup, command: list[str], settings: ClientSettings) -> str:
    """A shell script that does what `_become` does. It refers to the key, and never shows it."""
    lines = []
    for file in setup.files:
        folder, path = shlex.quote(str(file.path.parent)), shlex.quote(str(file.path))
        lines += [f"mkdir -p -m 700 {folder}", f"cat > {path} <<'END'\n{file.text}END"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in setup.variables.items()]
    lines += [f"export {name}={_key_reference(settings)}" for name in setup.key_variables]
    return "\n".join([*lines, shlex.join(command)])


def _key_reference(settings: ClientSettings) -> str:
    if settings.given_api_key:
        return '"$PUNA_API_KEY"'
    if settings.api_key_file:
        return f'"$(cat {shlex.quote(str(settings.api_key_file))})"'
    return _NO_KEY
