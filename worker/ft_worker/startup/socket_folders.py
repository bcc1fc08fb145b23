"""Has `multiprocessing` make its socket folders inside the launcher's, which is removed when the job ends.

The launcher removes the sockets of the processes that it kills, but cannot tell whose a dead process's socket was. A
loader worker often leaves one: when its rank dies it exits, while its queue's thread is still opening that socket.
"""

import contextlib
import functools
import os
from typing import Any

from ft_worker.protocol import ipc
from ft_worker.startup.import_callbacks import when_imported

_LONGEST_FOLDER = 107 - len("/pymp-12345678/listener-12345678")  # a socket's path has 107 bytes at most


def install() -> None:
    folder = os.path.dirname(os.environ.get(ipc.SOCKET_VARIABLE, ""))
    if 0 < len(os.fsencode(folder)) <= _LONGEST_FOLDER:
        when_imported("multiprocessing.util", functools.partial(_redirect, folder))


def _redirect(launchers: str, util: Any) -> None:
    plain, process = util.get_temp_dir, util.process

    @functools.wraps(plain)
    def get_temp_dir() -> Any:
        import shutil
        import tempfile

        config = getattr(process.current_process(), "_config", {})
        # A script that has chosen another TMPDIR keeps it.
        if config.get("tempdir") is None and tempfile.gettempdir() == os.path.dirname(launchers):
            with contextlib.suppress(OSError):  # as in a container that does not see the folder
                config["tempdir"] = own = tempfile.mkdtemp(prefix="pymp-", dir=launchers)
                util.Finalize(None, shutil.rmtree, (own,), {"ignore_errors": True}, exitpriority=-100)
        return plain()

    util.get_temp_dir = get_temp_dir
