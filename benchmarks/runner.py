"""Runs a benchmark's jobs on one thread each, keeps every result, and resumes."""

import argparse
import contextlib
import gc
import itertools
import json
import logging
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from unittest import mock

RUNS = Path(__file__).parent / "runs"
_SPAWN = multiprocessing.get_context("spawn")
_WORKER = {
    "TF_NUM_INTRAOP_THREADS": "1",
    "TF_NUM_INTEROP_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    # By default glibc hands large buffers back after each step, and timings measure page faults.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
}


def parser(description, seeds=(0, 1, 2)):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    if seeds:
        parser.add_argument("--seeds", type=int, nargs="+", default=list(seeds))
    return parser


def grid(**axes):
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


def run(name, function, jobs, workers, **environment):
    """Returns each job merged with `function(**job)`. Delete `runs/<name>.jsonl` to start over."""
    with mock.patch.dict(os.environ, _WORKER | environment):
        pool = ProcessPoolExecutor(workers, _SPAWN, _start_worker, (_SPAWN.Value("i"),))
        return _run(name, function, jobs, pool)


def run_alone(name, function, jobs):
    """Like `run`, but each job has a new process, the whole machine and the default settings."""
    return [_run(name, function, [job], ProcessPoolExecutor(1, _SPAWN))[0] for job in jobs]


def _run(name, function, jobs, pool):
    RUNS.mkdir(exist_ok=True)
    log, start = RUNS / f"{name}.jsonl", time.monotonic()
    log.touch()
    done = {_key(job): result for job, result in map(json.loads, log.read_text().splitlines())}
    with contextlib.ExitStack() as stack:
        stack.callback(pool.shutdown, cancel_futures=True)
        futures = {pool.submit(function, **job): job for job in jobs if _key(job) not in done}
        for count, future in enumerate(as_completed(futures), 1):
            job, result = futures[future], future.result()
            done[_key(job)] = result
            with log.open("a") as file:
                print(json.dumps([job, result]), file=file)
            minutes = (time.monotonic() - start) / 60
            print(f"{name} [{count}/{len(futures)}, {minutes:.1f} min] {job}", flush=True)
    return [job | done[_key(job)] for job in jobs]


def column(results, field, **match):
    return [row[field] for row in results if match.items() <= row.items()]


def print_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    text = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
    print("\n" + text)
    return text


def _start_worker(started):
    if hasattr(os, "sched_setaffinity"):  # a core of its own steadies a worker's timings
        cores = sorted(os.sched_getaffinity(0))
        with started.get_lock():
            core, started.value = cores[started.value % len(cores)], started.value + 1
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), [core])
    gc.set_threshold(100_000)  # tracing allocates millions of objects
    # TensorFlow takes a worker's many short fits for one function that keeps being retraced.
    logging.getLogger("tensorflow").addFilter(lambda record: "retracing" not in record.getMessage())


def _key(job):
    return json.dumps(job, sort_keys=True)
