"""How a command ends. Status 1 means that a comparison differs, so nothing else may end with it."""

import _thread
import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

import click

from jdl._base.errors import JdlError
from jdl.cli._terminal import report
from jdl_kernels.threads import ThreadSettingError

BAD_INPUT = 2
INTERNAL_ERROR = 70
_SIGNALLED = 128  # plus the signal's number, as a shell reports it
CLOSED_PIPE = 141  # as a shell reports SIGPIPE


@contextlib.contextmanager
def exit_statuses() -> Iterator[None]:
    """Turns whatever stops a command into one message and its status."""
    with _noting_interrupts() as interrupted:
        try:
            try:
                yield
            finally:
                if sys.stdout is not None:
                    sys.stdout.flush()  # here, where a failure can still be reported
            if interrupted:  # A library has swallowed it.
                raise KeyboardInterrupt
        except (click.ClickException, click.exceptions.Exit):
            raise
        except (Exception, KeyboardInterrupt) as error:
            # A library that is interrupted while it is imported may raise an error of its own instead.
            if isinstance(error, KeyboardInterrupt):
                interrupted.append(signal.SIGINT)
            status = _SIGNALLED + interrupted[0] if interrupted else _reported(error)
            _drop_unwritable_output()
            sys.exit(status)


def _reported(error: BaseException) -> int:
    if isinstance(error, BrokenPipeError):
        return CLOSED_PIPE
    with contextlib.suppress(OSError):  # stderr may be what is full
        if isinstance(error, JdlError | ThreadSettingError):
            report("error", error)
        elif isinstance(error, MemoryError):
            report("error", str(error) or "there is not enough memory")
        elif str(error).startswith("RESOURCE_EXHAUSTED: "):  # XLA's status, on any device
            cause = str(error).splitlines()[0].removeprefix("RESOURCE_EXHAUSTED: ")
            report("error", f"there is not enough memory; try a smaller size or batch ({cause})")
        elif isinstance(error, OSError) and error.strerror:
            report("error", f"{error.filename or 'the output cannot be written'}: {error.strerror}")
        else:
            traceback.print_exception(error)
            return INTERNAL_ERROR
    return BAD_INPUT


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, and then complain and change the status."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[list[int]]:
    """Makes SIGTERM and SIGHUP clean up as Ctrl-C does, and yields a list of the signals that have come.

    Python drops an exception that is raised in a garbage collector's callback, and JAX has one. So the signal is sent
    again until it lands somewhere else.
    """
    interrupted: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return
    handlers = {kind: signal.getsignal(kind) for kind in signal.Signals if kind.name in ("SIGINT", "SIGTERM", "SIGHUP")}
    defaults = {kind: each for kind, each in handlers.items() if each in (signal.default_int_handler, signal.SIG_DFL)}
    hook = sys.unraisablehook

    def interrupt(kind: int, frame: FrameType | None) -> None:
        running = [each.f_code for each, _ in traceback.walk_stack(frame)]
        if any(code.co_filename.startswith("<frozen importlib") for code in running):
            # An extension module that is interrupted as it starts may crash. Outputs are atomic, so none is damaged.
            os._exit(_SIGNALLED + kind)
        interrupted.append(kind)
        if on_dropped.__code__ not in running:  # It would be dropped there too.
            raise KeyboardInterrupt
        send_again()

    def on_dropped(event: "sys.UnraisableHookArgs") -> None:
        if event.exc_type is KeyboardInterrupt and interrupted:
            send_again()
        else:
            hook(event)

    def send_again() -> None:
        threading.Timer(0.01, _thread.interrupt_main, interrupted[:1]).start()

    for kind in defaults:
        signal.signal(kind, interrupt)
    sys.unraisablehook = on_dropped
    try:
        yield interrupted
    finally:
        sys.unraisablehook = hook
        for kind, handler in defaults.items():
            signal.signal(kind, handler)
