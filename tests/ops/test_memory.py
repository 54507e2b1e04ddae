"""Peak memory at a real size, which small tensors cannot show."""

import sys

import pytest

from benchmarks import places


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
@pytest.mark.slow
def test_chosen_places_need_their_result_and_32_megabytes():
    assert not {work: megabytes for work, megabytes in places.extra_megabytes().items() if megabytes > 32}
