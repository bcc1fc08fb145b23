"""The launcher puts this folder on PYTHONPATH, so every Python process of a job runs this file first.

That may be another interpreter than the launcher's, of any age, in which `ft_worker` is not installed.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    before = set(sys.modules)
    try:
        _find_package()
        from ft_worker.startup import install

        install.install()
        install.make_way_for_script(set(sys.modules) - before)
    except Exception as error:
        if os.getsid(0) == os.getpid() and os.environ.get("FT_SUPERVISOR_RANK") == "0":
            cause = sys.executable + " cannot load ft_worker (" + repr(error) + ")"
            sys.stderr.write("ft: " + cause + ", so its steps, collectives and stacks cannot be seen.\n")


def _find_package() -> None:
    """Never through `sys.path`: the package's neighbours are another environment's libraries."""
    import importlib.machinery
    import importlib.util

    root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    spec = importlib.machinery.PathFinder.find_spec("ft_worker", [root])
    if spec and spec.loader:
        sys.modules["ft_worker"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)


def _run_the_one_that_this_hides() -> None:
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


sys.path[:] = [each for each in sys.path if os.path.abspath(each) != _HERE]
_start()
_run_the_one_that_this_hides()
