"""What a long-lived process keeps is bounded, and dropping it is safe."""

import gc
import linecache
import weakref

import pytest
import torch

from attn_rewrite import compiled_report, flash_attention, fuse
from attn_rewrite.entry import history
from attn_rewrite.internals import threads
from attn_rewrite.kernels.cpu import build, launch
from attn_rewrite.spec.algebra import call
from attn_rewrite.spec.attention import Attention
from attn_rewrite.spec.expr import score, weight
from tests.support import Compiled, assert_close, plain, qkv


def test_the_history_keeps_the_latest_sites(monkeypatch):
    monkeypatch.setattr(history, "MOST_SITES", 2)
    for n in 20, 21, 22:
        Compiled(plain, dynamic=False)(*qkv(n))
    assert [site.shape[-1] for site in compiled_report().sites] == [21, 22]
    fuse(plain)(*qkv(600, batch=(1,)))
    assert [site.shape[-1] for site in compiled_report().sites] == [22, 600]
    history.HISTORY.sites.append(first := compiled_report().sites[0])
    assert compiled_report().sites[1:] == [first]


def test_a_cpu_kernel_outlives_its_caches_while_it_runs(monkeypatch):
    args, builds, executables = qkv(), [], []
    prepared, run = launch._prepared, threads.run

    def evict_and_run(*arguments):
        # From Python 3.12, two threads may compile one build, and the second replaces the first's.
        executables.append(weakref.ref(vars(builds.pop()[0]).pop("executable")))
        build.build.cache_clear()
        launch._prepared_for.cache_clear()
        gc.collect()
        assert executables[0]() is not None
        run(*arguments)

    monkeypatch.setattr(launch, "_prepared", lambda *x: builds.append(prepared(*x)) or builds[-1])
    monkeypatch.setattr(threads, "run", evict_and_run)
    assert_close(flash_attention(*args, scale=1 / 3, kernel="cpu"), plain(*args), 1e-5)
    gc.collect()
    assert executables[0]() is None


def test_generated_triton_source_lives_as_long_as_its_programs():
    pytest.importorskip("triton")
    from attn_rewrite.kernels.triton.program import Program

    spec = Attention(call("mul", score(torch.float32), 0.4321), weight())
    programs = [Program(spec, None, wide=False) for _ in range(2)]
    filename = programs[0].score.fn.__code__.co_filename
    for is_kept in True, False:
        programs.pop()
        gc.collect()
        assert (filename in linecache.cache) == is_kept
