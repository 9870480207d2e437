"""A progress bar that shows only where someone is watching."""

import multiprocessing
import sys
import threading

from tqdm.auto import tqdm


def progress_bar(verbose: bool | int | str, total: int, description: str, unit: str) -> tqdm:
    """Make a bar on stderr. ``"auto"`` shows it in a terminal or notebook, but not in a worker."""
    automatic = verbose == "auto"
    return tqdm(
        total=total,
        desc=description,
        unit=unit,
        disable=not (_is_watched() if automatic else verbose),
        leave=not automatic,
        delay=0.5 if automatic else 0,
    )


def _is_watched() -> bool:
    if multiprocessing.parent_process() or threading.current_thread() != threading.main_thread():
        return False
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") or (sys.stderr is not None and sys.stderr.isatty())
