"""``python -m crckit``."""

from crckit.cli.commands import main

if __name__ == "__main__":
    main(prog_name="crckit")
