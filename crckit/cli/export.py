"""``crckit export``: a model as one ONNX file."""

from pathlib import Path

import click

import crckit
from crckit.cli import options
from crckit.cli.output import note


@click.command(cls=options.Command)
@click.argument("model", type=options.EXISTING)
@click.option("-o", "--output", type=options.NEW_FILE, required=True, help="The .onnx to write.")
def export(model: Path, output: Path) -> None:
    """Write MODEL as one ONNX file, which runs without torch or crckit."""
    if output.exists() and output.samefile(model):
        raise ValueError(f"{output} is the model itself. Write to another file.")
    if output.suffix.lower() != ".onnx":
        raise ValueError(f"The output's name must end in .onnx; got {output}.")
    crckit.export_onnx(crckit.load(model), output)
    note(f"Wrote {output} ({output.stat().st_size / 1e6:,.1f} MB).")
