"""The `stream-executor` command."""

import signal
import sys

from ._machine import AS_COMMAND
from ._native import run_command


def main() -> int:
    # Python's own handler would only run once the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = sys.argv[1:]
    return run_command(["stream-executor", *arguments], sys.executable, [*AS_COMMAND, *arguments])


if __name__ == "__main__":
    sys.exit(main())
