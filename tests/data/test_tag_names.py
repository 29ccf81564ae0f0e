import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fusevqa.data.datasets.tag_names import read_tag_names
from fusevqa.errors import InputError

NAMES = ["band aid", "yoke (animal equipment)"]


@pytest.mark.parametrize(
    "text",
    [
        "Band_Aid\nyoke_(animal_equipment)",
        "\ufeffBAND AID\r\n\r\n yoke (animal  equipment) \r\nband aid\r\n",
        '"band aid";\n;\n"yoke (animal equipment)";\n',
    ],
)
def test_case_whitespace_and_delimiters_are_normalized(tmp_path, text):
    (tmp_path / "names").write_bytes(text.encode())
    assert read_tag_names(str(tmp_path / "names")) == NAMES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"cat\n2,dog\n", "line 2 has more than one field"),
        (b"\n\n", "names, got 0"),
        ("cat\n".encode("utf-16"), "decode"),
        (None, "No such file"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, cause):
    if content:
        (tmp_path / "names").write_bytes(content)
    with pytest.raises(InputError, match=f"{cause}.*Set tagger.names"):
        read_tag_names(str(tmp_path / "names"))


def test_download_is_cached(tmp_path):
    (tmp_path / "names").write_text("\n".join(NAMES))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert read_tag_names(f"{url}/names") == NAMES
        with pytest.raises(InputError, match="404"):
            read_tag_names(f"{url}/absent")
        server.shutdown()
    assert read_tag_names(f"{url}/names") == NAMES


def test_lvis_file_has_1203_names(real_data_root):
    assert len(read_tag_names(str(real_data_root / "lvis-v1-names.txt"))) == 1203
