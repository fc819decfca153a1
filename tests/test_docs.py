"""The examples in the docs run, and the links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text):
        assert (page.parent / target).exists(), target
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    blocks = re.findall(r"^```(python|console)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    calls = [["-c", "\n".join(code for kind, code in blocks if kind == "python")]]
    lines = (line for kind, code in blocks if kind == "console" for line in code.splitlines())
    calls += [["-m", *shlex.split(line[2:], comments=True)] for line in lines if line.startswith("$ betahat")]
    for call in calls:
        done = subprocess.run([sys.executable, *call], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
