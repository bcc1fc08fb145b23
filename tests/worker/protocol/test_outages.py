"""Which exceptions may come from an outage of storage or the network."""

import concurrent.futures
import errno
import json
import subprocess
import urllib.error

import pytest
import torch
from torch._utils import ExceptionWrapper

from ft_worker.protocol import exceptions


class StorageError(OSError):
    def __init__(self, bucket, key):
        super().__init__(errno.EIO, f"{bucket}/{key}")


def caused_by(error, cause):
    error.__cause__ = cause
    return error


def from_a_worker(error):
    try:
        raise error
    except Exception:
        wrapper = ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises(Exception, match="Caught") as caught:
        wrapper.reraise()
    return caught.value


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionResetError(), True),
        (urllib.error.URLError("down"), True),
        (concurrent.futures.TimeoutError(), True),
        (subprocess.TimeoutExpired("rsync", 1), True),
        (RuntimeError("DataLoader timed out after 5 seconds"), True),
        (caused_by(ValueError("no data"), caused_by(KeyError(1), OSError())), True),
        (from_a_worker(StorageError("bucket", "key")), True),
        (torch.multiprocessing.ProcessRaisedException("Traceback\n  File x\nFileNotFoundError: shard", 0, 1), True),
        (from_a_worker(json.JSONDecodeError("bad", "", 0)), False),
        (ValueError("timeout must be positive"), False),
        (FloatingPointError("the weights are not finite"), False),
        (RuntimeError("Connection closed by peer"), False),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_oserror_or_timeout_is_known_however_it_is_wrapped(error, expected):
    assert exceptions.is_outage(error) == expected
