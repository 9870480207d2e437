"""End a short command sooner: unloading torch and its like is a fifth of one prediction's time."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SHORT_COMMANDS = ("predict", "info")  # in training, a plug-in may have left a file to be closed


@contextmanager
def quick_exit() -> Iterator[None]:
    """Skip the unloading of modules, unless the command is running inside another program."""
    try:
        yield
    except SystemExit as stop:
        program, *arguments = sys.orig_argv[-len(sys.argv) :] or [""]
        is_ours = Path(program).stem == "crckit" and arguments == sys.argv[1:]
        if is_ours and arguments and arguments[0] in _SHORT_COMMANDS and isinstance(stop.code, int):
            atexit.register(_leave, stop.code)
        raise


def _leave(status: int) -> None:
    atexit.unregister(_leave)
    atexit._run_exitfuncs()  # the other libraries' handlers
    with suppress(OSError):  # the ordinary exit then reports the failed write
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
