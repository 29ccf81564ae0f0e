import hashlib
import io
import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from fusevqa.commands.main import main
from fusevqa.data.datasets import coco
from fusevqa.data.datasets.registry import read_split
from fusevqa.data.io import download
from fusevqa.data.options import DataLocation
from tests.data import test_daquar, test_vqa_rad
from tests.samples import (
    FIRST_IMAGE_PATH,
    VAL_ANNOTATIONS_FILE,
    VAL_QUESTIONS_FILE,
    make_zip_bytes,
    read_dataset_split,
)

TRUNCATED_BYTES = 100_000


class MirrorHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_file_headers()

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Range"]))
        if self.path == "/val2014.zip" and self.server.scripted_failures:
            action = self.server.scripted_failures.pop(0)
            if action == "truncate":
                self.wfile.write(self.send_file_headers()[:TRUNCATED_BYTES])
            else:
                self.send_error(503)
        else:
            self.wfile.write(self.send_file_headers())

    def send_file_headers(self):
        content = self.server.files.get(self.path[1:])
        if content is None:
            self.send_error(404)
            return b""
        is_partial = self.server.supports_ranges and "Range" in self.headers
        if is_partial:
            content = content[int(self.headers["Range"].removeprefix("bytes=").rstrip("-")) :]
        self.send_response(206 if is_partial else 200)
        if "?zip=" not in self.path:  # This archive is streamed, so its size is unknown.
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(color_dataset_root, monkeypatch):
    def build_archive(pattern):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for path in color_dataset_root.glob(pattern):
                archive.write(path, path.relative_to(color_dataset_root))
            archive.writestr("filler", np.random.default_rng(0).bytes(3 * TRUNCATED_BYTES))
        return file.getvalue()

    server = ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler)
    server.files = {
        "v2_Questions_Val_mscoco.zip": build_archive(VAL_QUESTIONS_FILE),
        "v2_Annotations_Val_mscoco.zip": build_archive(VAL_ANNOTATIONS_FILE),
        "val2014.zip": build_archive("val2014/*"),
    }
    server.requests, server.scripted_failures, server.supports_ranges = [], [], True
    digest = hashlib.sha256(server.files["val2014.zip"]).hexdigest()
    monkeypatch.setitem(coco.ZIP_SHA256, "val2014", digest)
    monkeypatch.setattr(download, "_RETRY_DELAYS_SECONDS", (0,))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def command(mirror, tmp_path):
    url = f"http://127.0.0.1:{mirror.server_port}"
    url_flags = [f"--vqa_url={url}", f"--coco_url={url}/"]
    return ["download", f"--data.root={tmp_path}", "--split=val", *url_flags]


def test_download_reports_size_and_skips_existing_files(mirror, command, tmp_path, capsys):
    main(command)
    assert len(read_dataset_split(tmp_path).with_images()) == 30
    stderr = capsys.readouterr().err
    assert stderr.index("0.9 MB  to download in total") < stderr.index("%|")
    main(command)
    assert len(mirror.requests) == 3


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes(
    mirror, command, tmp_path, run_failing_command, supports_ranges
):
    mirror.scripted_failures, mirror.supports_ranges = ["truncate", "fail", "fail"], supports_ranges
    assert "again to resume" in run_failing_command(*command)
    assert not (tmp_path / "val2014.zip").exists()
    partial_size = (tmp_path / "val2014.zip.part").stat().st_size
    main(command)
    assert 0 < partial_size <= TRUNCATED_BYTES
    assert mirror.requests[-1] == ("/val2014.zip", f"bytes={partial_size}-")
    assert (tmp_path / "val2014.zip").read_bytes() == mirror.files["val2014.zip"]


def test_dropped_connections_are_retried(mirror, command, tmp_path):
    mirror.scripted_failures = ["truncate", "fail", "truncate", "fail"]
    main(command)
    assert (tmp_path / "val2014.zip").read_bytes() == mirror.files["val2014.zip"]


@pytest.mark.parametrize(
    ("checksums", "expected_message"), [("true", "SHA-256"), ("false", "corrupt")]
)
def test_corrupt_download_is_not_moved_to_destination(
    mirror, command, tmp_path, run_failing_command, checksums, expected_message
):
    content = bytearray(mirror.files["val2014.zip"])
    content[TRUNCATED_BYTES] ^= 1
    mirror.files["val2014.zip"] = content
    assert expected_message in run_failing_command(*command, f"--checksums={checksums}")
    assert not (tmp_path / "val2014.zip").exists()


def test_images_under_data_photos_are_not_downloaded(mirror, command, color_dataset_root):
    main([*command, f"--data.photos={color_dataset_root}"])
    assert [path for path, _ in mirror.requests if "2014" in path] == []


def test_missing_remote_file_aborts_before_any_download(mirror, command, run_failing_command):
    del mirror.files["val2014.zip"]
    assert "404" in run_failing_command(*command)
    assert not mirror.requests


def test_insufficient_disk_space_aborts_before_any_download(
    mirror, command, run_failing_command, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200_000))
    assert "0.2 MB free and needs 0.9 MB" in run_failing_command(*command)
    assert not mirror.requests


def test_interactive_download_prompts_unless_yes_is_set(mirror, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", lambda _: "n")
    with pytest.raises(SystemExit, match="Download canceled"):
        main(command)
    assert not mirror.requests
    main([*command, "--yes"])
    assert len(mirror.requests) == 3


def test_incomplete_image_directory_triggers_download(command, color_dataset_root, tmp_path):
    (tmp_path / "val2014").mkdir()
    shutil.copy(color_dataset_root / FIRST_IMAGE_PATH, tmp_path / FIRST_IMAGE_PATH)
    main(command)
    assert len(read_dataset_split(tmp_path).with_images().get_images()) == 12


def test_okvqa_and_gqa_use_their_own_urls(mirror, command, color_dataset_root, tmp_path):
    for name, vqav2_name in (
        ("OpenEnded_mscoco_val2014_questions", VAL_QUESTIONS_FILE),
        ("mscoco_val2014_annotations", VAL_ANNOTATIONS_FILE),
    ):
        mirror.files[f"ok/{name}.json.zip"] = make_zip_bytes(
            {f"{name}.json": (color_dataset_root / vqav2_name).read_bytes()}
        )
    gqa_questions = json.dumps({"01": {"imageId": "n1", "question": "Red?", "answer": "yes"}})
    mirror.files["gqa/questions1.2.zip"] = make_zip_bytes(
        {"val_balanced_questions.json": gqa_questions}
    )
    mirror.files["gqa/images.zip"] = make_zip_bytes(
        {"images/n1.jpg": (color_dataset_root / FIRST_IMAGE_PATH).read_bytes()}
    )
    url = f"http://127.0.0.1:{mirror.server_port}"
    for name, question_count in (("okvqa", 30), ("gqa", 1)) * 2:
        main([*command, f"--data.name={name}", f"--okvqa_url={url}/ok", f"--gqa_url={url}/gqa"])
        location = DataLocation(name=name, root=str(tmp_path))
        assert len(read_split(location).with_images()) == question_count
    assert len(mirror.requests) == 5


def test_daquar_and_vqa_rad_download_in_published_layout(mirror, tmp_path, capsys):
    mirror.files |= test_daquar.OFFICIAL_FILES
    mirror.files["rad/"] = json.dumps(test_vqa_rad.PUBLIC_RECORDS).encode()
    mirror.files["rad/?zip="] = make_zip_bytes(test_vqa_rad.IMAGE_FILES)
    url = f"http://127.0.0.1:{mirror.server_port}"
    url_flags = [f"--daquar_url={url}", f"--vqa_rad_url={url}/rad/"]
    url_flags += [f"--vqa_rad_photos_url={url}/rad/?zip="]
    for name, expected_sizes in (("daquar", [2, 3]), ("vqa_rad", [3, 2])) * 2:
        main(["download", f"--data.root={tmp_path}", f"--data.name={name}", *url_flags])
        location = DataLocation(name=name, root=str(tmp_path))
        splits = (read_split(location, split).with_images() for split in ("train", "test"))
        assert list(map(len, splits)) == expected_sizes
    assert len(mirror.requests) == 5
    assert "unknown  " in capsys.readouterr().err
