import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import pytest

from hazehawk.overlap import in_turns, opencv_unthreaded


@pytest.mark.parametrize(("count", "threads", "depth"), [(0, 2, 3), (40, 1, 1), (40, 4, 9)])
def test_jobs_taken_in_turns_come_back_in_order_and_are_not_fetched_far_ahead(
    count, threads, depth
):
    dice, seen = random.Random(threads), []

    def jobs():
        for index in range(count):
            assert index - len(seen) < depth
            time.sleep(dice.random() / 1000)  # a second thread in here would raise ValueError
            yield lambda index=index: time.sleep(dice.random() / 300) or index

    with ThreadPoolExecutor(threads) as pool:
        for result in in_turns(jobs(), pool, depth):
            seen.append(result)
    assert seen == list(range(count))


def test_a_job_runs_on_the_thread_that_fetched_it_while_another_runs():
    both = threading.Barrier(2, timeout=30)

    def job_for(fetcher):
        return lambda: (both.wait(), fetcher is threading.current_thread())[1]

    jobs = (job_for(threading.current_thread()) for _ in range(6))
    with ThreadPoolExecutor(2) as pool:
        assert list(in_turns(jobs, pool, 4)) == [True] * 6


@pytest.mark.parametrize("in_source", [True, False])
def test_an_error_is_raised_after_the_results_before_it(in_source):
    def jobs():
        yield from [lambda: 1, lambda: 2]
        yield 1 / 0 if in_source else lambda: 1 / 0

    seen = []
    with ThreadPoolExecutor(3) as pool, pytest.raises(ZeroDivisionError):
        seen.extend(in_turns(jobs(), pool, 5))
    assert seen == [1, 2]


def test_opencv_gets_its_threads_back_whichever_stream_ends_first():
    before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    first, second = opencv_unthreaded(), opencv_unthreaded()
    first.__enter__()
    second.__enter__()
    assert cv2.getNumThreads() == 1
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert cv2.getNumThreads() == 3
    cv2.setNumThreads(before)
