"""The command line. Commands import their work only when they run, so that it starts fast."""

import atexit
import gc
import io
import os
import signal
import sys

import click

from ptq.cli.commands import COMMANDS
from ptq.cli.terminal import complain, showing_progress
from ptq.errors import CheckError, Error
from ptq.threads import QUIET_BLAS

_STOPPING = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
"""Windows has no SIGHUP."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order of use, where click would sort them.

    def invoke(self, ctx: click.Context) -> object:
        try:
            with showing_progress():
                return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (Error, OSError) as error:
            complain("Error", str(error))
            ctx.exit(1 if isinstance(error, CheckError) else 2)
        except KeyboardInterrupt:
            complain("Interrupted", "nothing was written")
            ctx.exit(128 + signal.SIGINT)


@click.group(
    cls=_Commands, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="ptq")
def ptq() -> None:
    """Quantize TFLite (LiteRT) models after training.

    \b
    To start:
      ptq apply int8-static model.tflite --data samples.npz

    Exit status: 0 done, 1 a check failed, 2 bad input.
    """


class _Stopped(BaseException):
    """Raised on a signal. SystemExit would be mistaken for one that a data script raised."""


def _stop(number: int, _frame: object) -> None:
    _ignore_stops()
    raise _Stopped(number)


def _ignore_stops() -> None:
    """Lets the clean-up finish, even though a closed terminal sends SIGHUP twice."""
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)


def main() -> None:
    # Leaving through an exception removes partial and temporary files.
    for number in _STOPPING:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    # A large graph is many small objects, which the collector would scan again and again.
    gc.set_threshold(2_000_000)
    atexit.register(gc.freeze)
    # Pydantic would look through every installed package for plug-ins of its own.
    os.environ.update(QUIET_BLAS | {"PYDANTIC_DISABLE_PLUGINS": "1"} | os.environ)
    # On Windows, a file or a pipe would get a code page that lacks most characters.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        ptq()
    except _Stopped as stopped:
        status = 128 + stopped.args[0]
    finally:
        _ignore_stops()
    sys.exit(status)
