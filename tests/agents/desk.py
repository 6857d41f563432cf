"""A user's home and project, in which an agent is launched."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

from tests.agents.model import FINISHED

INSTALLS = Path(__file__).parent.parent.parent / ".venv/agents"
KEY = '!the-"key"-of-$the-\\tests'
STEP = "sh step.sh"
_STEP_SCRIPT = f"""\
step=$(($(cat .done) + 1))
echo $step > .done
cat .results/$step 2>/dev/null || echo {FINISHED}
"""


class Desk:
    def __init__(self, server, folder):
        self.server, self.home, self.project = server, folder / "home", folder / "project"
        self.own_files = {}
        self._log_start = len(server.log)
        self.home.mkdir()
        (self.project / ".results").mkdir(parents=True)
        (self.project / "step.sh").write_text(_STEP_SCRIPT)
        (self.project / ".done").write_text("0")

    @property
    def steps_done(self):
        return int((self.project / ".done").read_text())

    def plan_steps(self, count, words_each=5):
        """The command then prints new text at each run, and says when it has run `count` times."""
        for step in range(self.steps_done + 1, self.steps_done + count):
            words = random.Random(step).choices(("red", "oak", "sun", "ivy", "elm"), k=words_each)
            lines = [" ".join(words[start : start + 20]) for start in range(0, words_each, 20)]
            (self.project / ".results" / str(step)).write_text("\n".join(lines))

    def configure(self, path, settings):
        text = settings if isinstance(settings, str) else json.dumps(settings)
        (self.home / path).parent.mkdir(parents=True, exist_ok=True)
        (self.home / path).write_text(text)
        self.own_files[path] = text

    def launch(self, agent, model, *arguments):
        programs = (INSTALLS / "node_modules/.bin", INSTALLS / "aider/bin", os.environ["PATH"])
        variables = {
            "HOME": str(self.home),
            "PATH": os.pathsep.join(map(str, programs)),
            "OLLAMA_HOST": f"127.0.0.1:{self.server.port}",
            "PUNA_API_KEY": KEY,
        }
        command = [sys.executable, "-m", "puna", "launch", agent, "--model", model, "--"]
        ran = subprocess.run(
            [*command, *arguments],
            cwd=self.project,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        with (self.home.parent / "output").open("a") as output:
            output.write(ran.stdout)
        assert ran.returncode == 0, ran.stdout[-4000:]
        return ran.stdout

    def requests(self):
        """The server's log entry for each request that an agent has sent for a reply."""
        entries = map(json.loads, self.server.log[self._log_start :].splitlines())
        paths = ("/v1/messages", "/v1/responses", "/v1/chat/completions")
        return [entry for entry in entries if entry.get("path") in paths]
