"""The entry point of `python -m echo_lightning`."""

from echo_lightning.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
