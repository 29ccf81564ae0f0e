"""Directory traversal, which file listing and dataset discovery share."""

import pytest

from fusevqa.errors import InputError
from fusevqa.files import MAX_SEARCH_DEPTH, iter_search_levels, list_files


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return [root / name for name in names]


def test_list_files_skips_hidden_entries_and_preserves_case(tmp_path):
    expected = create_files(tmp_path, "A.png", "a.png", "b/c/d/e/f/g.png")
    create_files(tmp_path, ".hidden", ".git/config", "__MACOSX/a.png")
    assert list_files(tmp_path) == expected


def test_symlinked_directories_are_visited_once(tmp_path):
    create_files(tmp_path, "external/1.png", "root/images/2.png")
    root = tmp_path / "root"
    (root / "images/cycle").symlink_to(root)
    (root / "link").symlink_to(tmp_path / "external")
    (root / "second_link").symlink_to(tmp_path / "external")
    assert list_files(root) == [root / "images/2.png", root / "link/1.png"]


def test_list_files_passes_errors_to_handler(tmp_path):
    errors = []
    assert list_files(tmp_path / "missing", on_error=errors.append) == []
    assert [type(error) for error in errors] == [FileNotFoundError]


def test_search_is_case_insensitive_and_depth_limited(tmp_path):
    create_files(tmp_path, "VAL.csv", "a/b/c/d/e/val.csv")
    levels = list(iter_search_levels(tmp_path, "--data.root"))
    assert len(levels) == MAX_SEARCH_DEPTH + 1
    assert levels[0][tmp_path]["val.csv"].name == "VAL.csv"


def test_missing_search_root_names_the_flag(tmp_path):
    with pytest.raises(InputError, match=r"Cannot open directory .*Check --data\.photos"):
        next(iter_search_levels(tmp_path / "missing", "--data.photos"))
