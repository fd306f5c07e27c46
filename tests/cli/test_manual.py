import shlex

import pytest

from tests.support.cli import REPOSITORY, xlapy
from tests.support.pages import code_blocks
from xlapy.cli.entry import COMMANDS

PAGE = REPOSITORY / "docs/cli.md"


def test_every_command_is_in_the_manual():
    assert all(f"`{command}`" in PAGE.read_text() for command in COMMANDS)


@pytest.mark.integration
def test_every_command_line_in_the_manual_succeeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in code_blocks(PAGE):
        if block.language == "python":
            exec(block.text, {})
        elif block.language == "sh":
            for line in block.text.splitlines():
                program, *arguments = shlex.split(line)
                assert program == "xlapy"
                xlapy(*arguments)
