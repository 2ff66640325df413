"""Other Python processes that start at once, because a server has imported the slow libraries for all of them."""

import gc
import multiprocessing
import os
import runpy
import sys

_LIBRARIES = ["datasets", "pandas", "pytest", "scipy.stats", "sklearn.metrics", "timm", "transformers.trainer"]
_MOST_SECONDS = 400


def start_python(*arguments, log, cwd=".", env=None):
    """Like `python -c CODE ...` or `python -m MODULE ...`. All that it prints goes to the file `log`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    environment = {**os.environ, **(env or {})}
    child = context.Process(target=_run, args=([*map(str, arguments)], log, cwd, environment))
    child.start()
    return child


def exit_status(child):
    """Wait for the child, and end it if it hangs."""
    try:
        child.join(_MOST_SECONDS)
        return child.exitcode
    finally:
        child.kill()


def _run(arguments, log, cwd, environment):
    gc.freeze()
    multiprocessing.set_start_method(None, force=True)  # as in a new interpreter
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    kind, program, *rest = arguments
    sys.argv = [kind, *rest]
    if kind == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})
