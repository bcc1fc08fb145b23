"""Reading the stack of a thread that runs on."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ft_worker.probe import stacks


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="other releases do not collect while they make a frame")
def test_no_collection_comes_in_the_midst_of_the_walk():
    def note(*_):
        callers.append(sys._getframe(1).f_code.co_name)

    def deep(levels):
        return deep(levels - 1) if levels else pool.submit(stacks.current_stacks).result()

    callers, thresholds = [], gc.get_threshold()
    gc.callbacks.append(note)
    gc.set_threshold(1, 1000, 1000)
    try:
        with ThreadPoolExecutor() as pool:
            found = deep(50)[threading.get_ident()]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert callers and "stack_from" not in callers and gc.isenabled()
    assert [each.f_code.co_name for each in found].count("deep") == 51
