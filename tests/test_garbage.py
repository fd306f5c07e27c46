import gc

import pytest

from xlapy.garbage import collecting_less


@pytest.mark.parametrize(("own", "is_raised"), [(700, True), (0, False), (10**6, False)])
def test_the_callers_threshold_is_never_lowered_and_comes_back(own, is_raised):
    before = gc.get_threshold()
    gc.set_threshold(own)
    try:
        with pytest.raises(ZeroDivisionError), collecting_less(), collecting_less():
            inside = gc.get_threshold()[0]
            raise ZeroDivisionError
        assert inside > own if is_raised else inside == own
        assert gc.get_threshold() == (own, *before[1:])
    finally:
        gc.set_threshold(*before)
