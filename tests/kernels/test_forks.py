"""A child that is forked while another thread works finds no lock held."""

import os
import re

import pytest

from tests.kernels.test_triton_compiles import python
from tests.test_structure import FILES

PLACES = ["importing", "compiling", "in_a_cached_property", "in_llvmlite", "matching"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_attend_wherever_another_thread_was():
    printed = python("-m", "tests.kernels.forks", *PLACES)
    assert printed.splitlines() == [f"{place} True" for place in PLACES]


def test_every_lock_is_one_that_forks_wait_for():
    makes_one = re.compile(r"\b(R?Lock|Condition|Semaphore)\(")
    makers = [name for name, path in FILES.items() if makes_one.search(path.read_text())]
    assert makers == ["attn_rewrite.internals.locks"]
