"""Stop a command at each of its writes to a folder, as a full disk or a kill would."""

import errno
import io
import itertools
import os
import shutil
from contextlib import suppress

import pytest


def _run_with_hook(command, folder, hook):
    """Calls `hook` before each change of a file in `folder`, and after each opening for writing."""
    is_busy = False

    def call_hook():
        nonlocal is_busy
        if not is_busy:
            is_busy = True
            try:
                hook()
            finally:
                is_busy = False

    def hooked(function):
        def call(path, *arguments, **options):
            if isinstance(path, int) or str(path).startswith(str(folder)):
                call_hook()
            return function(path, *arguments, **options)

        return call

    def hooked_open(path, mode="r", *arguments, **options):
        file = plain_open(path, mode, *arguments, **options)
        if mode[0] in "wax" and str(path).startswith(str(folder)):
            try:
                call_hook()
            except OSError:
                file.close()
                raise
        return file

    plain_open = io.open
    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "link", "unlink", "fsync"):
            patch.setattr(os, name, hooked(getattr(os, name)))
        patch.setattr(io, "open", hooked_open)
        command(folder)


def after_each_kill(command, start, scratch):
    """Copies of the folder `start` as it is on disk at each write of `command`, where no clean-up has run."""
    folder = shutil.copytree(start, scratch / "running")
    copies = []
    _run_with_hook(command, folder, lambda: copies.append(shutil.copytree(folder, scratch / f"killed-{len(copies)}")))
    return copies


def after_each_full_disk(command, start, scratch):
    """Copies of the folder `start` after one write of `command` has failed, for each of its writes."""
    for failing in itertools.count():
        folder = shutil.copytree(start, scratch / f"full-{failing}")
        if not _fail_at(failing, command, folder):
            return
        yield folder


def _fail_at(failing, command, folder):
    """Whether the command got as far as that write."""
    writes = itertools.count()

    def fail():
        if next(writes) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    with suppress(OSError):
        _run_with_hook(command, folder, fail)
    return next(writes) > failing
