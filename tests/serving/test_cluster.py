"""Ray reads its settings on import, so each cluster has a process of its own."""

import sys

import pytest

from tests.support.cli import REPOSITORY, shell
from tests.support.serving import adder, serve_command
from tests.support.texts import FULL

pytestmark = pytest.mark.integration


def test_two_nodes_survive_the_death_of_a_replica(tmp_path):
    result = shell(sys.executable, "-m", "tests.support.ray_drill", tmp_path, cwd=REPOSITORY)
    assert "recovered" in result.out


if FULL:

    def test_one_command_starts_a_cluster_of_its_own(tmp_path):
        (model := tmp_path / "add.mlir").write_text(adder(1))
        with serve_command(model, "--ray") as client:
            assert client.predict("default", [[1, 2, 3]]) == [[2, 3, 4]]
        assert client.process.returncode == 0
