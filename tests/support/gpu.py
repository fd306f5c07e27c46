"""The cuda backend as test parameters. Only a missing GPU may skip."""

import pytest

from xlapy.backend import get_backend

_NO_GPU = get_backend("cuda").unavailable_reason()

_SKIP = pytest.mark.skipif(bool(_NO_GPU), reason=f"no GPU: {_NO_GPU}")
GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.integration, _SKIP])
CUDA_MODES = ["cuda:mode=emulate", GPU]
