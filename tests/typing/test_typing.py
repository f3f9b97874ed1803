"""Strict type checkers accept a right application and refuse wrong signatures."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.needs import need

APPLICATION = Path(__file__).with_name("application.py")
REFUSED = {number for number, line in enumerate(APPLICATION.read_text().splitlines(), 1) if line.endswith("# refused")}


def lines_with_errors(folder, *command):
    shutil.copy(APPLICATION, folder)
    done = subprocess.run(
        [sys.executable, "-m", *command, APPLICATION.name], cwd=folder, capture_output=True, text=True
    )
    print(done.stdout, done.stderr)
    return {int(number) for number in re.findall(r"application\.py:(\d+)\S* (?:- )?error", done.stdout)}


def test_mypy_refuses_the_wrong_signatures_and_nothing_else(tmp_path):
    assert lines_with_errors(tmp_path, "mypy", "--strict", "--cache-dir", os.devnull) == REFUSED


def test_pyright_refuses_the_wrong_signatures_and_nothing_else(tmp_path):
    need(shutil.which("node"), "pyright needs Node.js")
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": "strict"}))
    assert lines_with_errors(tmp_path, "pyright", "--pythonpath", sys.executable) == REFUSED
