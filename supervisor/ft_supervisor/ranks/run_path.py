"""What a rank runs under `--run-path`. As under torchrun, an uncaught exception goes to the rank's error file."""

import runpy
import sys

from torch.distributed.elastic.multiprocessing.errors import record

if __name__ == "__main__":
    del sys.argv[0]
    record(runpy.run_path)(sys.argv[0], run_name="__main__")
