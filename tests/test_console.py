import logging
import subprocess
import sys

from fusevqa.console import log_info


def test_log_info_writes_one_escaped_line_to_stderr(capsys):
    log_info("100% of %s\x1b[2J")
    assert capsys.readouterr() == ("", "100% of %s\\x1b[2J\n")


def test_root_handler_does_not_duplicate_messages(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(sys.stderr)])
    log_info("Loading")
    assert capsys.readouterr().err == "Loading\n"


def test_log_level_set_before_import_is_respected():
    program = (
        "import logging; logging.getLogger('fusevqa').setLevel(logging.WARNING)\n"
        "from fusevqa.console import log_info; log_info('Loading')"
    )
    process = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert process.stderr == b""
