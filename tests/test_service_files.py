"""The files in services/, as far as they can be checked without installing them."""

import plistlib
import shutil
import subprocess
from pathlib import Path

import pytest

SERVICES = Path(__file__).parent.parent / "services"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_every_line_of_the_unit():
    command = ["systemd-analyze", "verify", SERVICES / "puna.service"]
    verified = subprocess.run(command, capture_output=True, text=True)
    assert verified.returncode == 0, verified.stderr
    assert "puna.service" not in verified.stderr  # An unknown key is only a warning.


def test_the_launchd_job_serves_from_the_users_home_and_logs_there(tmp_path):
    home = tmp_path / "my home"
    for folder in (".local/bin", "Library/Logs"):
        (home / folder).mkdir(parents=True)
    (home / ".local/bin/puna").write_text('#!/bin/sh\necho "$@" >&2\n')
    (home / ".local/bin/puna").chmod(0o755)
    job = plistlib.loads((SERVICES / "local.puna.plist").read_bytes())
    subprocess.run(job["ProgramArguments"], env={"HOME": home, "PATH": "/usr/bin:/bin"}, check=True)
    assert (home / "Library/Logs/puna.log").read_text() == "serve\n"
    assert job["Label"] == "local.puna"
