"""Measurement of time and peak memory."""

import multiprocessing
import time

import psutil


def measure_best_times(functions, rounds):
    """Run the functions in alternation. Return the best seconds and the result of each."""
    times, results = [float("inf")] * len(functions), [None] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            results[index] = None
            started = time.perf_counter()
            results[index] = function()
            times[index] = min(times[index], time.perf_counter() - started)
    return times, results


def _run_on_request(function, warm_up, arguments, pipe):
    function(*warm_up)
    pipe.send("ready")
    pipe.recv()
    result = function(*arguments)
    pipe.send("done")
    pipe.recv()
    return result


def measure_peak_megabytes(function, warm_up, arguments):
    """Return the MB that ``function(*arguments)`` adds to a new process, after a warm-up call."""
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    child = context.Process(target=_run_on_request, args=(function, warm_up, arguments, child_pipe))
    child.start()
    child_pipe.close()
    parent_pipe.recv()
    child_process = psutil.Process(child.pid)
    before = peak = child_process.memory_info().rss
    parent_pipe.send("go")
    finished = False
    while not finished:
        finished = parent_pipe.poll()
        peak = max(peak, child_process.memory_info().rss)
    parent_pipe.send("end")
    child.join()
    return (peak - before) / 1e6
