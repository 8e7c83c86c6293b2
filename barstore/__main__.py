"""Run the command line as `python -m barstore`."""

from barstore.cli.app import main

if __name__ == "__main__":
    main()
