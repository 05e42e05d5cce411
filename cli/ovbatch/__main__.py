"""Lets `python -m ovbatch` stand for the command."""

from ovbatch.main import main

if __name__ == "__main__":
    main()
