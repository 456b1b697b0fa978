"""The `stream-executor` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # Python's own handler would only run once the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(["stream-executor", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
