"""Running a command inside a `HubUser`'s process."""

import logging
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock


def run_command(arguments, free_memory):
    """Return the status, the output and the notices, on a machine with so many bytes free."""
    from huggingface_hub import constants

    from rwkv7.cli import main

    assert constants.ENDPOINT.startswith("http://127.0.0.1:")
    with (
        mock.patch.object(sys, "argv", ["rwkv7", *arguments]),
        mock.patch.object(logging.getLogger("rwkv7"), "handlers", []),
        mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=free_memory)),
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
    ):
        try:
            main()
        except SystemExit as exit:
            return exit.code, stdout.getvalue(), stderr.getvalue()
