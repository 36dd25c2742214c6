"""Each target accepts what it must. These tests need none of the toolchains."""

import pytest

from tests.targets.required import REQUIRED, accepted


@pytest.mark.slow
@pytest.mark.parametrize("target", REQUIRED)
def test_a_target_accepts_what_is_required_of_it(target):
    for key in REQUIRED[target]:
        assert accepted(key, target)[2], key
