import numpy as np
import onnx
import pytest

from benchmarks import jobs, lengths
from tests.support.onnx_models import parse_model

pytestmark = pytest.mark.integration


def test_both_engines_generate_with_the_cache_that_they_gave(tmp_path):
    text = """g (int64[1, n] ids, int64[1, t] mask, int64[1, n] positions, int64[1, p] past)
        => (int64[1, 1, 100] logits, int64[1, t] present) {
        present = Concat<axis = 1>(past, ids)
        total = ReduceSum(present)
        depth = Constant<value = int64 {100}>()
        values = Constant<value = int64[2] {0, 1}>()
        logits = OneHot(total, depth, values)
    }"""
    onnx.save(parse_model(text), path := tmp_path / "sums.onnx")
    engines = [jobs.Engine(name, 1, True) for name in ("xlapy", "onnxruntime")]
    setup = lengths.Setup(*engines, 1, 1, 1, 1)
    ours, theirs = setup.run_both(jobs.generate, path, [1, 2], [np.zeros((1, 0), np.int64)], 5)
    assert ours.results == theirs.results == [3, 6, 12, 24, 48]
    assert 1 <= ours.compilations[-1] < 5 and len(ours.seconds) == 5


def test_the_spectral_error_ignores_phase_and_notices_pitch_and_length():
    steps = np.arange(8192)
    tone = [np.sin(0.3 * steps)]
    assert lengths.spectral_error([np.cos(0.3 * steps)], tone) < 0.01
    assert lengths.spectral_error([np.sin(0.4 * steps)], tone) > 1
    assert lengths.spectral_error([tone[0][1:]], tone) == np.inf
