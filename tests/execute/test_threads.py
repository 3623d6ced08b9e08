"""Worker threads run with one BLAS thread, and the user's setting is restored."""

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from scstab._core.threads import map_in_threads


def read_blas_thread_counts(_=None):
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_nested_workers_have_one_blas_thread_until_the_last_exits():
    def read_in_nested_workers(_):
        return list(map_in_threads(read_blas_thread_counts, range(2), 2))

    with threadpool_limits(2, "blas"):
        assert list(map_in_threads(read_in_nested_workers, range(3), 2)) == [[{1}, {1}]] * 3
        assert read_blas_thread_counts() == {2}
        with pytest.raises(ZeroDivisionError):
            list(map_in_threads(lambda divisor: 1 / divisor, range(2), 2))
        assert read_blas_thread_counts() == {2}
