import threading
import time

import pytest

from hbmtop.monitor.polling import Job, Poller
from tests.live import wait_for


def readers():
    return {thread for thread in threading.enumerate() if thread.name == "hbmtop-read"}


def test_hung_reads_hold_up_no_other_and_threads_do_not_pile_up():
    release, started, before = threading.Event(), [], readers()
    hung = [Job(lambda: started.append(1) or release.wait()) for _ in range(16)]
    live, poller = Job(lambda: "fine"), Poller(time.monotonic)
    for _ in range(30):
        poller.run([*hung, live], 0.05)
        assert wait_for(live.take)[0] == "fine"
    wait_for(lambda: len(started) == 16 and len(readers() - before) == 17)
    assert not any(job.take() for job in hung)
    release.set()
    wait_for(lambda: len(readers() - before) == 1)
    poller.close()
    wait_for(lambda: not readers() - before)


def test_a_job_runs_only_when_it_is_due():
    now, runs = [0.0], []
    job, poller = Job(lambda: runs.append(now[0]), 1.0), Poller(lambda: now[0], inline=True, early_s=0.1)
    for now[0] in (0.0, 0.5, 0.95, 1.5, 2.0):
        poller.run([job], 1)
    assert runs == [0.0, 0.95, 2.0]


def test_a_bug_in_a_read_is_not_swallowed():
    job, poller = Job(lambda: 1 / 0), Poller(time.monotonic)
    poller.run([job], 30)
    poller.close()
    with pytest.raises(ZeroDivisionError):
        job.take()
