"""Prints pip constraints that pin everything a user installs to the lowest version that we declare."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
for requirement in project["dependencies"] + extras:
    print(re.sub(r"([\w-]+)(\[.*\])?>=([^,]+).*", r"\1==\3", requirement))
