"""A DDP job that knows nothing of us. In attempt N, one rank runs the Nth of the functions that are named."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from ports import free_ports
from torch import nn

LONG = float(os.environ.get("LONG", 0))  # for as long as a healthy phase lasts
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def hold(until):
    while not until():
        time.sleep(0.01)


def sleeps():
    time.sleep(900)  # in sleeps


def freezes():
    os.kill(os.getpid(), signal.SIGSTOP)  # in freezes


def sleeps_with_the_gil():
    ctypes.PyDLL(None).sleep(900)  # in sleeps_with_the_gil


def spins():
    while True: pass  # in spins  # noqa: E701  # fmt: skip


def spins_with_the_gil():
    sum(range(10**15))  # in spins_with_the_gil


def mismatches():
    dist.broadcast(torch.ones(3), src=0)  # in mismatches


def outlives_its_exception():
    threading.Thread(target=sleeps).start()
    raise ValueError("bad batch")  # in outlives_its_exception


def outsleeps_a_timeout():
    time.sleep(900)  # in outsleeps_a_timeout


def raises():
    raise ValueError("bad batch")  # in raises


def raises_and_lingers():
    try:
        raise ValueError("bad batch")  # in raises_and_lingers
    finally:
        for each in psutil.Process().net_connections("tcp"):  # the others fail first
            if each.raddr:
                with socket.socket(fileno=os.dup(each.fd)) as connection:
                    connection.shutdown(socket.SHUT_RDWR)
        hold(lambda: os.path.exists("victim"))


def has_a_cuda_error():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")  # in has_a_cuda_error


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


def is_terminated():
    print("ready")
    sleeps()


def for_long(work):
    end = time.monotonic() + LONG
    while time.monotonic() < end:
        work()


def computes():
    for_long(lambda: None)


def compiles():
    subprocess.run([sys.executable, "-c", f"import time\nwhile time.process_time() < {LONG / 2}: pass"], check=True)
    for_long(lambda: subprocess.run(["sleep", "0.3"], check=True))


def evaluates():
    for_long(lambda: net(x))


def saves():
    with open("slow", "wb", buffering=0) as file:
        for_long(lambda: (file.write(b"." * 100), time.sleep(0.1)))


def downloads():
    with socket.create_connection(("127.0.0.1", int(os.environ["SERVER"]))) as connection:
        while connection.recv(1000):
            pass


def is_debugged():
    import pdb

    with socket.create_connection(("127.0.0.1", int(os.environ["TERMINAL"]))) as connection:
        pdb.Pdb(stdin=connection.makefile(), stdout=connection.makefile("w"), nosigint=True).set_trace()
        connection.close()


def is_traced():
    print("ready", os.getpid())
    hold(lambda: os.path.exists("go"))


def train(rank, **how):
    global net, x
    plan = sys.argv[1].split(",")[attempt:][:1]
    if rank == 0:
        computes()  # a slow start
    dist.init_process_group("gloo", rank=rank, **how)
    impatient = dist.new_group(timeout=timedelta(seconds=1)) if plan == ["outsleeps_a_timeout"] else None
    net, x = nn.Linear(4, 1), torch.ones(4)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(5):
        if (rank, step) == (1, 3):
            for name in "+".join(plan).split("+") if plan else ():
                globals()[name]()
        try:
            dist.all_reduce(torch.ones(1), group=impatient if step == 3 else None)
        except RuntimeError:
            import atexit

            atexit.register(open, "victim", "w")
            raise
        model(x).sum().backward()
        optimizer.step()
    dist.barrier()


def spawned(index, port):
    train(1 - index, init_method=f"tcp://127.0.0.1:{port}", world_size=2)


if __name__ == "__main__":
    if os.environ["WORLD_SIZE"] == "1":
        torch.multiprocessing.start_processes(spawned, free_ports(1), 2, start_method="fork")
    else:
        train(int(os.environ["RANK"]))
    os._exit(0)
