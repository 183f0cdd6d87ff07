"""The `hazehawk` command. Each package adds its subcommands through entry points."""

from __future__ import annotations

import logging
import sys
from importlib.metadata import entry_points
from typing import NoReturn

import click
import cv2

import hazehawk
from hazehawk.errors import HazehawkError

_GROUP = "hazehawk.commands"
_EXTRAS = {
    "torch": "train",
    "safetensors": "train",
    "scipy": "train",
    "matplotlib": "report",
    "onnxscript": "train",
    "onnx": "engines",
    "cuda": "cuda",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(entry_points(group=_GROUP).names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return next((point.load() for point in entry_points(group=_GROUP, name=cmd_name)), None)


class _OneLine(logging.Formatter):
    """File names may hold line breaks and terminal escapes."""

    def format(self, record: logging.LogRecord) -> str:
        return "".join(
            c if c.isprintable() else ascii(c)[1:-1] for c in record.getMessage().strip()
        )


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(hazehawk.__version__, prog_name="hazehawk")
def cli() -> None:
    """Find people and vehicles in drone video, through haze and darkness."""


def main() -> NoReturn:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine())
    log = logging.getLogger("hazehawk")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    cv2.setNumThreads(1)  # frames run in parallel; a pool inside each would only contend
    try:
        sys.exit(cli(sys.argv[1:] or ["--help"], "hazehawk", standalone_mode=False))
    except (click.Abort, KeyboardInterrupt):
        log.error("hazehawk: interrupted")
        sys.exit(130)
    except click.ClickException as error:
        message = " ".join(error.format_message().split())
    except HazehawkError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get((error.name or "").partition(".")[0])
        remedy = f"pip install '.[{extra}]'" if extra else "pip install ."
        message = (
            f"this command needs {error.name}, from hazehawk[{extra}]" if extra else str(error)
        )
        message += f". In hazehawk's checkout, run: {remedy}"
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    log.error("hazehawk: %s", message)
    sys.exit(2)
