"""The helper threads run every job once, whoever else is using them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from stitcher_storage.parallel import run_all


@pytest.mark.parametrize("count", [0, 1, 2, 3, 20])
def test_each_job_runs_once_when_calls_nest_and_overlap(count):
    def inner():
        ran = []
        results = run_all([lambda i=i: ran.append(i) or i for i in range(count)], nbytes=2**30)
        return results, sorted(ran)

    with ThreadPoolExecutor(3) as callers:
        for results in callers.map(lambda _: run_all([inner] * 3, nbytes=2**30), range(50)):
            assert results == [(list(range(count)),) * 2] * 3


def test_the_error_of_any_job_reaches_the_caller():
    for failing in range(4):
        with pytest.raises(ZeroDivisionError):
            run_all([lambda x=i - failing: 1 / x for i in range(4)], nbytes=2**30)
