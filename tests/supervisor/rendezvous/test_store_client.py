"""What becomes of an exception in one of the store client's threads."""

import sys

PROGRAM = """
    import sys, threading
    from ft_supervisor.processes.loop import Loop
    from ft_supervisor.rendezvous.store import StoreLost
    from ft_supervisor.rendezvous.store_client import Callbacks, PollPlan, StoreClient

    class Store:
        new_connection = lambda self: self
        publish_status = keep_alive = has = lambda *_: False
        put_if_absent = lambda _, key, value: value
        wait = lambda *_: threading.Event().wait()
        def delete(self, key):
            raise eval(sys.argv[1])

    loop, losses = Loop(), []
    StoreClient(Store(), "", "a", PollPlan(1.0), loop, Callbacks(print, id, losses.append)).forget_run()
    loop.until(lambda: losses)
    print(*losses)
"""


def test_a_lost_store_is_reported_and_a_bug_is_raised_in_the_event_loop(job):
    command = sys.executable, job.write("client.py", PROGRAM)
    assert job.execute(*command, "StoreLost('it is gone')").finish().stdout == "it is gone\n"
    assert "the thread ft-send raised KeyError" in job.execute(*command, "KeyError()").finish(1).stderr
