"""The entry point of the `engine` program: garbage collector settings and Ctrl-C handling."""

import atexit
import gc
import os
import signal
import sys

_GC_THRESHOLD = 50_000


class _Interrupted(BaseException):
    """Raised on SIGINT instead of KeyboardInterrupt, which Click would catch and report as "Aborted!"."""


def run() -> None:
    # Commands create few reference cycles. At the default threshold, collection takes 10% of a short run.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_collection)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        from engine.cli import main

        main(prog_name="engine")
    except BaseException as error:
        # Libraries may wrap _Interrupted in another exception, so check whether the handler has run.
        if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:
            sys.exit("Interrupted. Nothing is half-written, and the command can be run again.")
        if not isinstance(error, OSError):  # commands handle their OSErrors, so one here came from printing
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes stdout again on exit
        sys.exit(
            f"Error: The output could not be written: {error.strerror}. What the command recorded is kept. "
            "Check the disk's free space."
        )


def _skip_final_collection() -> None:
    # torch's optimisers import Triton, whose bindings print a leak report unless they are collected.
    if "triton" not in sys.modules:
        gc.freeze()


def _handle_interrupt(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second SIGINT exits without joining threads
    raise _Interrupted


if __name__ == "__main__":
    run()
