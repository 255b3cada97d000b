"""What the commands' parsers are made of."""

import argparse
from typing import Any, NoReturn

from uad_lightning.core.errors import UserError

SETTINGS_HELP = "Any setting can be given as a dotted flag, such as {}."
NAMES: dict[str, Any] = {"nargs": "+", "metavar": "NAME", "help": "default: all"}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def command(commands: Any, name: str, summary: str, settings: str = "", function: str = "") -> Parser:
    """`settings` are examples of dotted flags, for a command that takes them."""
    parser = commands.add_parser(
        name, help=summary, description=summary, epilog=settings and SETTINGS_HELP.format(settings)
    )
    parser.set_defaults(function=function or name)
    if settings:
        parser.set_defaults(overrides={})
    return parser


def add_trust(parser: Parser) -> None:
    parser.add_argument("--trust", action="store_true", help="allow class paths from other packages, and run them")
