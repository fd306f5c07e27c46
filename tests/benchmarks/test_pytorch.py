import pytest
import torch

from benchmarks import pytorch
from benchmarks.timing import Effort

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("job", pytorch.JOBS)
def test_both_compilers_are_timed(job):
    model, inputs = torch.nn.Linear(4, 4), {"input": torch.randn(2, 4)}
    ours, peer = pytorch.measure(model, inputs, job, Effort(1, 0), {"backend": "eager"})
    assert ours[0] > ours[1] > 0 and min(peer) > 0
