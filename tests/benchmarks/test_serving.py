import pytest
from click.testing import CliRunner

from benchmarks.serving import main

pytestmark = pytest.mark.integration


def test_the_benchmark_checks_its_answers_and_reports_each_figure():
    result = CliRunner().invoke(main, ["--seconds=0.1", "--width=64"], catch_exceptions=False)
    assert result.exit_code == 0
    for phrase in ("REST adds", "gRPC adds", "batched", "statuses {", "memory after each quarter"):
        assert phrase in result.output
