"""The ``crckit`` command, which gathers the others and reports their errors."""

import functools
import os
import warnings
from typing import Any

import click

import crckit
from crckit.cli.add import add
from crckit.cli.audit import audit
from crckit.cli.compare import compare
from crckit.cli.demo import demo
from crckit.cli.evaluate import evaluate
from crckit.cli.export import export
from crckit.cli.fit import fit
from crckit.cli.info import info
from crckit.cli.output import note
from crckit.cli.predict import predict
from crckit.cli.short_commands import quick_start_and_exit

_MISTAKES = (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError)
_NOT_MISTAKES = (BrokenPipeError, click.exceptions.Exit, click.Abort)


class OneLineErrors(click.Group):
    """Report a user's mistake as one line. ``CRCKIT_DEBUG=1`` shows the traceback."""

    def __call__(self, *arguments: Any, **settings: Any) -> Any:
        with quick_start_and_exit():
            return super().__call__(*arguments, **settings)

    def invoke(self, context: click.Context) -> Any:
        note_once = functools.cache(note)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note_once(f"Warning: {message}")
            try:
                return super().invoke(context)
            except _NOT_MISTAKES:
                raise
            except click.UsageError as error:
                note(f"Error: {error.format_message()}")
                context.exit(2)
            except _MISTAKES as error:
                if os.environ.get("CRCKIT_DEBUG"):
                    raise
                note(f"Error: {error}")
                context.exit(1)


@click.group(cls=OneLineErrors, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(crckit.__version__)
def main() -> None:
    """Tell apart look-alike classes in photographs.

    A FOLDER has a subfolder for each class. A table of paths and labels works in its place.
    """


for command in (add, audit, compare, demo, evaluate, export, fit, info, predict):
    main.add_command(command)
