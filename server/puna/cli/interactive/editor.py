"""Ctrl-G: the message in the user's own editor."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from puna.errors import PunaError

_VARIABLES = ("OLLAMA_EDITOR", "VISUAL", "EDITOR")


def edited(text: str) -> str:
    command = _command()
    with tempfile.TemporaryDirectory(prefix="puna-") as folder:
        path = Path(folder, "message.txt")
        path.write_text(text, "utf-8", errors="replace")
        if code := subprocess.run([*command, path], check=False).returncode:
            raise PunaError(f"the editor {command[0]!r} exited with {code}")
        return path.read_text("utf-8-sig", errors="replace").rstrip("\n")


def _command() -> list[str]:
    setting = next(filter(None, (os.environ.get(name, "").strip() for name in _VARIABLES)), "vi")
    try:
        command = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError:  # a quote that is not closed
        command = [setting]
    if not shutil.which(command[0]):
        raise PunaError(f"the editor {command[0]!r} was not found; name one in OLLAMA_EDITOR")
    return command
