"""Lets a library ask for the GPUs while it is preloaded, as Lightning does, without spoiling the template.

torch then asks NVML instead of CUDA, and it does so in a fork, since NVML too leaves behind what a fork cannot use.
"""

import json
import os
from collections.abc import Callable

from ft_supervisor import torch_private
from ft_worker.startup.import_callbacks import when_imported

_is_in_template = True


def install() -> None:
    when_imported("torch.cuda", lambda _: torch_private.route_nvml_queries(_ask))


def become_rank() -> None:
    global _is_in_template
    _is_in_template = False


def _ask(query: Callable[[], object]) -> object:
    if not _is_in_template:
        return query()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, json.dumps(query()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as file:
        answer = file.read()
    os.waitpid(child, 0)
    return json.loads(answer) if answer else query()  # which then raises its error here
