"""Hub dataset layouts, downloaded by `huggingface_hub` from a local mock server."""

import hashlib
import io
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest
from huggingface_hub import constants
from pyarrow.parquet import write_table
from rich.filesize import decimal

from fusevqa.commands.main import main
from fusevqa.data.datasets.registry import read_labeled_split, read_split
from fusevqa.data.options import DataLocation
from fusevqa.errors import InputError, MissingSplitError

SHARD_SUFFIX = "-00000-of-00001.parquet"


def encode_parquet(rows):
    write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def build_vqa_shard(image_content, answers, question_id=1):
    row = {
        "question_id": question_id,
        "image_id": 9,
        "image": {"bytes": image_content.encode()},
        "question": "Who?",
    }
    return encode_parquet([row | {"answers": answers, "multiple_choice_answer": answers and "me"}])


def build_gqa_files():
    """Use lmms-lab's layout: a split's questions in one subset, and its images in another."""
    files = {}
    for split in ("train", "val", "testdev"):
        for name in (f"{split}_all", f"{split}_balanced"):
            questions = [
                {"id": f"0{index}", "imageId": f"n{index % 2}", "question": "Who?", "answer": name}
                for index in range(3)
            ]
            images = [
                {"id": f"n{index}", "image": {"bytes": f"{name} {index}".encode()}}
                for index in (1, 0)
            ]
            files[f"{name}_instructions/{split}{SHARD_SUFFIX}"] = encode_parquet(questions)
            files[f"{name}_images/{split}{SHARD_SUFFIX}"] = encode_parquet(images)
    return files


GQA_FILES = build_gqa_files()


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        files, name = self.server.files, self.path.partition("/resolve/main/")[2]
        tree = [
            {"type": "file", "path": path, "size": len(content), "oid": "0"}
            for path, content in files.items()
        ]
        content = files[name] if name else json.dumps(tree).encode()
        if name and "some/gated" in self.path:  # Only the file listing is public.
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
        else:
            self.send_response(200 if re.search("some/(vqa|gated)", self.path) else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.server.events += [name] * bool(name)
            self.wfile.write(content)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serve `files` as some/vqa. `events` records log messages and served files, in order."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files, server.events = {}, []
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("fusevqa.data.io.hub.log_info", server.events.append)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def make_location(root="some/vqa", **options):
    return DataLocation(name="hub", root=str(root), **options)


def read_image_contents(split):
    return [image.read().decode() for image in split.find_images()]


def test_logs_size_then_downloads_only_requested_split(hub, monkeypatch):
    shards = {
        f"data/val2014-0000{index}-of-00002.parquet": build_vqa_shard("a", ["me"] * 10, index)
        for index in range(2)
    }
    hub.files = shards | {f"data/train2014{SHARD_SUFFIX}": b"Never downloaded.", "README.md": b""}
    for _ in range(2):
        assert read_image_contents(read_labeled_split(make_location(), "val")) == ["a"]
    log_message, *downloaded = hub.events
    assert log_message.startswith(
        f"Downloading {decimal(sum(map(len, shards.values())))} of some/vqa"
    )
    assert downloaded == list(shards)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_split(make_location()).benchmark.uses_official_metric


@pytest.mark.parametrize(("split", "expected"), [(None, "validation"), ("test-dev", "testdev")])
def test_vqav2_splits_with_and_without_answers(hub, split, expected):
    answers = {"validation": [{"answer": "me"}] * 10, "testdev": None, "test": None}
    hub.files = {
        f"data/{name}{SHARD_SUFFIX}": build_vqa_shard(name, references)
        for name, references in answers.items()
    }
    loaded_split = read_split(make_location(), split)
    assert (read_image_contents(loaded_split), loaded_split.has_answers) == (
        [expected],
        expected == "validation",
    )


def test_fallback_to_test_split_applies_to_evaluation_only(hub, capsys):
    hub.files = {
        f"data/{name}{SHARD_SUFFIX}": build_vqa_shard(name, ["me"]) for name in ("train", "test")
    }
    split = read_split(make_location())
    assert (split.name, read_image_contents(split)) == ("test", ["test"])
    assert "There is no val, so test is scored" in capsys.readouterr().err
    with pytest.raises(MissingSplitError, match=r"only test, train.*--data\.held_out_photos"):
        read_labeled_split(make_location(), "val")


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize(
    ("root_suffix", "subset", "split", "expected"),
    [
        ("", "balanced", None, "val_balanced"),
        ("", "all", "testdev", "testdev_all"),
        ("", "testdev_balanced_instructions", None, "testdev_balanced"),
        ("/testdev_balanced_instructions", None, None, "testdev_balanced"),
    ],
)
def test_images_are_resolved_from_sibling_subset(
    hub, tmp_path, is_local, root_suffix, subset, split, expected
):
    hub.files = GQA_FILES
    for name, content in GQA_FILES.items() if is_local else ():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(content)
    loaded_split = read_split(
        make_location(f"{tmp_path if is_local else 'some/vqa'}{root_suffix}", subset=subset), split
    )
    assert loaded_split.get_column("question_id") == ["00", "02", "01"]
    assert loaded_split.get_column("references") == [[expected]] * 3
    assert read_image_contents(loaded_split) == [f"{expected} 0", f"{expected} 1"]
    downloaded = [] if is_local else [f"{expected}_instructions", f"{expected}_images"]
    assert [name.partition("/")[0] for name in hub.events[1::2]] == downloaded


def test_one_subset_word_selects_train_and_val(hub):
    hub.files = GQA_FILES
    split = read_labeled_split(make_location("some/vqa/balanced"), "train+val")
    assert read_image_contents(split) == [
        f"{name}_balanced {index}" for name in ("train", "val") for index in (0, 1)
    ]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        (
            make_location(),
            "val_all_instructions, val_balanced_instructions. Choose with --data.subset",
        ),
        (make_location(subset="balancd"), "no subset balancd, only testdev_all_images"),
        (make_location(subset="val_all_images"), "no column question"),
        (make_location("some/other"), "the hub request failed"),
    ],
)
def test_invalid_or_missing_subset_is_reported(hub, location, message):
    hub.files = GQA_FILES
    with pytest.raises(InputError, match=message):
        read_split(location)


@pytest.mark.parametrize(
    ("ids", "message"),
    [([1, 2], "1 of 1 images are missing"), ([9, 9], "two images with the id 9")],
)
def test_missing_or_duplicate_image_id_is_reported(hub, ids, message):
    images = [
        {"image_id": image_id, "image": {"bytes": bytes([index])}}
        for index, image_id in enumerate(ids)
    ]
    hub.files = {
        f"questions/val{SHARD_SUFFIX}": encode_parquet([{"image_id": 9.0, "question": "Who?"}]),
        f"images/train{SHARD_SUFFIX}": encode_parquet(images),
    }
    with pytest.raises(InputError, match=message):
        read_split(make_location()).find_images()


def test_math_vision_is_downloaded_to_data_root(hub, tmp_path):
    hub.files = {f"data/{name}{SHARD_SUFFIX}": name.encode() for name in ("test", "testmini")}
    flags = ["--data.name=math_vision", "--math_vision_id=some/vqa", "--split=test"]
    main(["download", *flags, f"--data.root={tmp_path / 'math'}"])
    assert [path.read_text() for path in tmp_path.glob("math/data/*")] == ["test"]


def test_gated_dataset_error_recommends_login(hub, run_failing_command):
    hub.files = {f"data/validation{SHARD_SUFFIX}": b"{}"}
    message = run_failing_command("eval", "prior", "--data.name=hub", "--data.root=some/gated")
    assert "huggingface.co/datasets/some/gated" in message
    assert "`hf auth login`" in message
    assert "spelling" not in message


def test_gated_model_is_reported(hub, tmp_path, run_failing_command):
    hub.files = {"fusevqa.json": b"{}"}
    assert "is gated" in run_failing_command("export", "some/gated", tmp_path / "out")


@pytest.mark.parametrize("reference", ["the beatles", "two"])
def test_ten_references_alone_do_not_select_official_metric(hub, reference):
    row = {"image": {"bytes": b"a"}, "question": "What?", "answers": [reference] * 10}
    hub.files = {f"data/validation{SHARD_SUFFIX}": encode_parquet([row])}
    benchmark = read_split(make_location()).benchmark
    for answer in (reference, f"{reference.capitalize()}."):
        assert benchmark.score(benchmark.clean_up(answer), [reference] * 10) == 1


@pytest.mark.parametrize("is_index", [False, True])
def test_corrupt_image_cache_is_rebuilt(tmp_path, cache_directory, is_index):
    (tmp_path / "val.parquet").write_bytes(build_vqa_shard("pixels", ["me"]))
    assert read_image_contents(read_split(make_location(tmp_path))) == ["pixels"]
    time.sleep(0.02)  # Exceed the resolution of ctime.
    (path,) = (
        path
        for path in (cache_directory / "photos").iterdir()
        if (path.suffix == ".json") == is_index
    )
    path.write_bytes(bytes(path.stat().st_size))
    assert read_image_contents(read_split(make_location(tmp_path))) == ["pixels"]


def test_only_known_publishers_are_public(hub, tmp_path, monkeypatch):
    hub.files = {f"data/validation{SHARD_SUFFIX}": (content := build_vqa_shard("a", ["me"]))}
    (tmp_path / "docvqa").mkdir()
    (tmp_path / "docvqa/val.parquet").write_bytes(content)
    assert not read_split(make_location(tmp_path / "docvqa")).benchmark.is_public
    assert not read_split(make_location()).benchmark.is_public
    monkeypatch.setattr("fusevqa.data.datasets.hub._BENCHMARK_PUBLISHERS", ["some"])
    assert read_split(make_location()).benchmark.is_public
