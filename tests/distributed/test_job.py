"""`Job.share` and `Job.map`, with a thread standing for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from gigatrain.distributed.job import Job, Mailbox


def jobs(size, per_image=1):
    """The job of each rank. They can gather values, if each runs on a thread of its own."""
    values, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def job(rank):
        def gather(value):
            values[rank] = value
            barrier.wait()
            return list(values)

        world = SimpleNamespace(rank=rank, size=size, gather=gather)
        return Job(world, SimpleNamespace(rank=rank % per_image, size=per_image))

    return list(map(job, range(size)))


def on_each(ranks, function):
    with ThreadPoolExecutor(len(ranks)) as threads:
        return list(threads.map(function, ranks))


def test_the_costliest_item_goes_first_and_each_to_the_team_with_least():
    assert [job.share([1, 1, 1, 3, 6]) for job in jobs(2)] == [[4], [0, 1, 2, 3]]
    assert [job.share([1] * 5) for job in jobs(2)] == [[0, 2, 4], [1, 3]]
    assert [job.share([7]) for job in jobs(3)] == [[0], [], []]


@pytest.mark.parametrize("teams", [1, 2, 5])
def test_each_item_has_one_team_and_the_loads_are_even(teams):
    costs = np.random.default_rng(0).lognormal(size=40)
    shares = [job.share(costs) for job in jobs(teams)]
    assert sorted(number for share in shares for number in share) == list(range(40))
    loads = [costs[share].sum() for share in shares]
    assert max(loads) - min(loads) < np.median(costs)


def test_the_ranks_of_a_team_have_one_share_unless_they_work_by_rank():
    ranks = jobs(4, per_image=2)
    assert [job.share([1] * 4) for job in ranks] == [[0, 2], [0, 2], [1, 3], [1, 3]]
    assert [job.by_rank().share([1] * 4) for job in ranks] == [[0], [1], [2], [3]]


@pytest.mark.parametrize("items", ["", "a", "abcde"])
@pytest.mark.parametrize(("size", "per_image"), [(1, 1), (3, 1), (4, 2)])
def test_a_rank_works_on_its_share_and_gets_all_results_in_order(size, per_image, items):
    costs = [2, 5, 0, 1, 4][: len(items)]

    def mapped(job):
        done = []
        results = job.map(lambda item: done.append(item) or item.upper(), items, costs)
        assert done == [items[number] for number in job.share(costs)]
        return "".join(results)

    assert on_each(jobs(size, per_image), mapped) == [items.upper()] * size


def test_a_team_reports_the_progress_of_all():
    def reported(job):
        starts = []
        job.map(str, "abc", [4, 1, 3], lambda *start: starts.append(start))
        return starts

    assert on_each(jobs(2), reported) == [[(0, 8)], [(0, 2), (2, 6)]]


def test_what_is_finished_is_saved_after_an_error_and_by_the_watchdog():
    job, saved = Job(watch=SimpleNamespace(before_exit=None)), []
    with pytest.raises(KeyError), job.finishing(lambda: saved.append(True)):
        job.watch.before_exit()
        raise KeyError
    assert len(saved) == 2 and job.watch.before_exit is None


def test_a_mailbox_gives_each_value_once():
    mailbox = Mailbox(Job())
    mailbox.post(1), mailbox.post(2)
    assert [mailbox.collect(), mailbox.collect()] == [[1, 2], []]
