"""Messages go through the logger "surgnb", which writes to standard error by default."""

import logging
import subprocess
import sys
from contextlib import redirect_stderr
from io import StringIO

import pytest

from surgnb.core.progress import log_info

IMPORT = "from surgnb.core.progress import log_info"


def test_message_goes_to_the_current_stderr_and_propagates(capsys, caplog):
    log_info("100% done")
    with redirect_stderr(StringIO()) as stderr:
        log_info("redirected")
    assert capsys.readouterr() == ("", "100% done\n") and stderr.getvalue() == "redirected\n"
    assert caplog.record_tuples == [("surgnb", logging.INFO, "100% done"), ("surgnb", logging.INFO, "redirected")]


def test_other_ranks_log_only_messages_for_everyone(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    log_info("main process only")
    log_info("every rank", everyone=True)
    assert capsys.readouterr().err == "every rank\n"


@pytest.mark.parametrize("is_configured_before_import", [False, True])
@pytest.mark.parametrize(
    ("configuration", "expected_stdout", "expected_stderr"),
    [
        ("logging.getLogger('surgnb').setLevel(logging.WARNING)", "", ""),
        ("logging.getLogger('surgnb').handlers = [logging.StreamHandler(sys.stdout)]", "message\n", ""),
        ("logging.basicConfig()", "", "INFO:surgnb:message\n"),
    ],
)
def test_standard_configuration_applies(configuration, expected_stdout, expected_stderr, is_configured_before_import):
    statements = [configuration, IMPORT] if is_configured_before_import else [IMPORT, configuration]
    code = "\n".join(["import logging, sys", *statements, "log_info('message')"])
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == (expected_stdout, expected_stderr)
