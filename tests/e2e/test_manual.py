"""The manual: its `sh` blocks run, its `toml` blocks load, its links lead somewhere, and its flags exist."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import BINARY, ROOT, Sandbox

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "deploy/README.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("demo")) as made:
        made.run("demo")
        yield made.folder / "gpublame-demo/store"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_page(page, sandbox, demo):
    """A `text` block needs servers or files of the reader's own, so its commands are only parsed."""
    shutil.copytree(demo, sandbox.folder / "store")
    sandbox.env["PATH"] = f"{Path(BINARY).parent}:{os.environ['PATH']}"
    script = "".join(block for block in blocks(page, "sh") if not block.startswith(("make ", "cargo ")))
    done = subprocess.run(["bash", "-ec", script], cwd=sandbox.folder, env=sandbox.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    for line in re.findall(r"^gpublame (.*)", "".join(blocks(page, "text")).replace("\\\n", ""), re.M):
        sandbox.run(*shlex.split(re.split(r" [|>] ", line)[0], comments=True), "--help")
    for toml in blocks(page, "toml"):
        sandbox.configure(toml)
        sandbox.run("config")
    for target in re.findall(r"(?:^|`)make ([a-z-]+)", page.read_text(), re.M):
        assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.M), target
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text().lower(), anchor


def test_every_command_is_in_the_manual_and_its_help_has_an_example_that_parses(sandbox):
    def commands(*above):
        listed = sandbox.run(*above, "--help").split("Commands:")[1].split("\n\n")[0]
        return [[*above, name] for name in re.findall(r"^  (\w+)", listed, re.M) if name != "help"]

    for command in commands() + commands("export"):
        assert f"`{command[0]}" in (ROOT / "docs/commands.md").read_text()
        examples = re.findall(r"^  gpublame (.*)", sandbox.run(*command, "--help").split("Example")[-1], re.M)
        assert examples, command
        for example in examples:
            sandbox.run(*shlex.split(re.split(r" [|>] ", example)[0]), "--help")
