"""A child that is forked while another thread works finds no lock held."""

import os

import pytest

from tests.kernels.test_triton_compiles import python

PLACES = ["importing", "compiling", "in_a_cached_property", "in_llvmlite"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_attend_wherever_another_thread_was():
    printed = python("-m", "tests.kernels.forks", *PLACES)
    assert printed.splitlines() == [f"{place} True" for place in PLACES]
