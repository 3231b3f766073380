"""Rows in waves: several processes compile one each, and then take turns at an idle device."""

import contextlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from typing import Any

import torch

from bench import measure
from bench.suites import Row

_held: dict[str, Any] = {}  # a process's row, between its two turns


def timed(
    rows: Sequence[Row], device: str, rounds: int, jobs: int, deadline: float
) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Each row with its peers' results. No wave starts after the deadline."""
    if not jobs:
        for row in itertools.takewhile(lambda _: time.monotonic() < deadline, rows):
            _build(row, device)
            yield row, _time(row, device, rounds)
        return
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    workers = [_worker() for _ in range(jobs)]
    for start in range(0, len(rows), jobs):
        if time.monotonic() > deadline:
            break
        wave = list(enumerate(rows[start : start + jobs]))
        wait([workers[n].submit(_compile, row, device) for n, row in wave])
        for n, row in wave:
            try:
                yield row, workers[n].submit(_time, row, device, rounds).result()
            except (BrokenExecutor, RuntimeError, KeyError) as error:  # a later run tries again
                print(f"lost {row.labels}: {error!r}")
                workers[n].shutdown()
                workers[n] = _worker()


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _build(row: Row, device: str) -> None:
    _held.clear()
    torch.compiler.reset()
    torch.manual_seed(0)
    work = row.build(row.dtype, device)
    _held.update(work=work, peers=measure.peers(work, device, row.peers))


def _compile(row: Row, device: str) -> None:
    _build(row, device)
    for name in _held["peers"].keys() - {"eager"}:
        with contextlib.suppress(Exception):  # the timed turn records failures
            measure.step(_held["peers"][name], _held["work"], row.train)
        torch.cuda.empty_cache()


def _time(row: Row, device: str, rounds: int) -> dict[str, Any]:
    try:
        return measure.row(_held.pop("work"), _held.pop("peers"), row.train, device, rounds)
    finally:
        torch.cuda.empty_cache()
