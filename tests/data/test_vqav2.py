import json
import random
import shutil
import zipfile

import pytest

from fusevqa.data.io import readers
from fusevqa.errors import InputError
from tests.samples import (
    FIRST_IMAGE_PATH,
    VAL_ANNOTATIONS_FILE,
    VAL_QUESTIONS_FILE,
    edit_json,
    read_dataset_split,
)


def read_contents(root, **location):
    split = read_dataset_split(root, **location).with_images()
    return split.questions[:], [image.digest for image in split.get_images()]


def move_path(root, source, target):
    (root / target).parent.mkdir(parents=True, exist_ok=True)
    (root / source).rename(root / target)


def zip_images(root):
    shutil.make_archive(str(root / "val2014"), "zip", root, "val2014")
    shutil.rmtree(root / "val2014")


def zip_all_files(root):
    zip_images(root)
    for name, file_type in (
        (VAL_QUESTIONS_FILE, "Questions"),
        (VAL_ANNOTATIONS_FILE, "Annotations"),
    ):
        with zipfile.ZipFile(root / f"v2_{file_type}_Val_mscoco.zip", "w") as archive:
            archive.write(root / name, name)
        (root / name).unlink()


def use_official_layout(root):
    move_path(root, VAL_QUESTIONS_FILE, f"Questions/{VAL_QUESTIONS_FILE}")
    move_path(root, VAL_ANNOTATIONS_FILE, f"Annotations/{VAL_ANNOTATIONS_FILE}")
    move_path(root, "val2014", "Images/mscoco/val2014")


def extract_into_subdirectories(root):
    move_path(root, VAL_QUESTIONS_FILE, f"v2_Questions_Val_mscoco/{VAL_QUESTIONS_FILE}")
    move_path(root, "val2014", "inner")
    move_path(root, "inner", "val2014/val2014")


def merge_image_directories(root):
    for path in list(root.glob("*2014/*.jpg")):
        move_path(root, path, f"images/{path.name}")


def use_coco_2017_names(root):
    for index, path in enumerate(sorted(root.glob("val2014/*.jpg"))):
        move_path(root, path, f"coco/{'train' if index % 2 else 'val'}2017/{path.name[-16:]}")


def add_symlink_loops(root):
    move_path(root, "val2014", "../elsewhere/val2014")
    (root / "coco").symlink_to(root.parent / "elsewhere")
    (root / "loop").symlink_to(root)
    (root / "self_link").symlink_to(root / "self_link")


def extract_partially(root):
    shutil.make_archive(str(root / "val2014"), "zip", root, "val2014")
    (root / FIRST_IMAGE_PATH).unlink()


def keep_zips_after_extraction(root):
    shutil.copytree(root, root.parent / "zips")
    zip_all_files(root.parent / "zips")
    use_official_layout(root)
    move_path(root, "Images/mscoco/val2014", "Images/val2014")
    shutil.rmtree(root.parent / "zips/train2014")
    move_path(root, "../zips", "zips")


def add_shallower_2017_release(root):
    (root / "val2017").mkdir()
    (root / "val2017/000000000001.jpg").write_bytes(b"not this one")
    move_path(root, "val2014", "coco2014/images/val2014")


def change_letter_case(root):
    move_path(root, VAL_QUESTIONS_FILE, VAL_QUESTIONS_FILE.lower())
    move_path(root, FIRST_IMAGE_PATH, FIRST_IMAGE_PATH.replace(".jpg", ".JPG"))
    move_path(root, "val2014", "Val2014")


def remove_train_split(root):
    shutil.rmtree(root / "train2014")
    for path in root.glob("*train2014*.json"):
        path.unlink()


def reformat_json_files(root):
    for name, key in ((VAL_QUESTIONS_FILE, "questions"), (VAL_ANNOTATIONS_FILE, "annotations")):
        entries = json.loads((root / name).read_text())[key]
        random.Random(name).shuffle(entries)
        for entry in entries[::2]:
            entry.update(question_id=str(entry["question_id"]), image_id=str(entry["image_id"]))
        text = json.dumps({key: entries}, indent=2)
        (root / name).write_text(text, encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "apply_layout",
    [
        zip_all_files,
        use_official_layout,
        extract_into_subdirectories,
        merge_image_directories,
        use_coco_2017_names,
        add_symlink_loops,
        extract_partially,
        keep_zips_after_extraction,
        add_shallower_2017_release,
        change_letter_case,
        remove_train_split,
        reformat_json_files,
    ],
)
def test_all_layouts_read_identically_without_modification(
    apply_layout, writable_dataset_root, color_dataset_root
):
    apply_layout(writable_dataset_root)
    mtimes = {
        path: path.lstat().st_mtime_ns
        for path in [writable_dataset_root, *writable_dataset_root.rglob("*")]
    }
    assert read_contents(writable_dataset_root) == read_contents(color_dataset_root)
    assert {
        path: path.lstat().st_mtime_ns
        for path in [writable_dataset_root, *writable_dataset_root.rglob("*")]
    } == mtimes


def test_record_fields_match_source_files(color_dataset_root):
    split = read_dataset_split(color_dataset_root)
    record = split.questions[split.get_column("question_id").index("2001")]
    assert record == {
        "question_id": "2001",
        "photo_id": "2",
        "question": "Red?",
        "references": ["no"] * 10,
        "answer_type": "yes/no",
        "question_type": "red?",
    }


def test_photos_flag_locates_images_outside_root(writable_dataset_root, color_dataset_root):
    move_path(writable_dataset_root, "val2014", "../coco/val2014")
    with pytest.raises(InputError, match=r"--data\.photos"):
        read_contents(writable_dataset_root)
    assert read_contents(
        writable_dataset_root, photos=str(writable_dataset_root.parent / "coco")
    ) == read_contents(color_dataset_root)
    assert read_contents(
        writable_dataset_root, photos=str(writable_dataset_root.parent / "coco/val2014")
    ) == read_contents(color_dataset_root)


def test_ambiguous_image_directories_are_rejected(writable_dataset_root):
    shutil.copytree(writable_dataset_root / "val2014", writable_dataset_root / "resized/val2014")
    move_path(writable_dataset_root, "val2014", "original/val2014")
    with pytest.raises(InputError, match=r"more than one location.*original.*resized"):
        read_contents(writable_dataset_root)


def test_extracted_copy_overrides_corrupt_zip_member(writable_dataset_root, color_dataset_root):
    (writable_dataset_root / FIRST_IMAGE_PATH).write_bytes(b"")
    zip_images(writable_dataset_root)
    with pytest.raises(InputError, match=r"val2014\.zip.*000000000001.*sibling directory"):
        read_contents(writable_dataset_root)
    (writable_dataset_root / "val2014").mkdir()
    shutil.copy(color_dataset_root / FIRST_IMAGE_PATH, writable_dataset_root / FIRST_IMAGE_PATH)
    assert read_contents(writable_dataset_root) == read_contents(color_dataset_root)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (
            VAL_ANNOTATIONS_FILE,
            lambda content: content["annotations"].pop(0),
            "no annotation for question 1000",
        ),
        (
            VAL_QUESTIONS_FILE,
            lambda content: content["questions"].pop(0),
            "no question for annotation 1000",
        ),
        (
            VAL_QUESTIONS_FILE,
            lambda content: content["questions"][0].update(image_id=5),
            "different images.*1000",
        ),
        (
            VAL_QUESTIONS_FILE,
            lambda content: content["questions"][1].update(question_id=1000),
            "repeats.*1000",
        ),
        (VAL_QUESTIONS_FILE, lambda content: content["questions"].clear(), "expected layout"),
        (
            VAL_ANNOTATIONS_FILE,
            lambda content: content["annotations"][3].update(answers=[]),
            r"\[3\]\.answers",
        ),
        (VAL_QUESTIONS_FILE, lambda content: content["questions"][2].pop("question"), "`question`"),
    ],
)
def test_inconsistent_files_are_rejected(writable_dataset_root, name, edit, message):
    edit_json(writable_dataset_root / name, edit)
    with pytest.raises(InputError, match=message):
        read_dataset_split(writable_dataset_root)


@pytest.mark.parametrize(
    "name", [VAL_QUESTIONS_FILE, "v2_Annotations_Val_mscoco.zip", "val2014.zip"]
)
def test_file_truncated_at_any_offset_is_rejected(writable_dataset_root, name):
    if name.endswith(".zip"):
        zip_all_files(writable_dataset_root)
    content = (writable_dataset_root / name).read_bytes()
    for length in [0, *random.Random(0).sample(range(len(content)), 20)]:
        (writable_dataset_root / name).write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"{name} is (truncated|a corrupt)"):
            read_contents(writable_dataset_root)


def test_missing_image_error_names_the_file(writable_dataset_root):
    (writable_dataset_root / FIRST_IMAGE_PATH).unlink()
    with pytest.raises(InputError, match=r"1 of 12 images are missing.*000000000001\.jpg"):
        read_contents(writable_dataset_root)


def test_oversized_file_is_rejected(color_dataset_root, monkeypatch):
    monkeypatch.setattr(readers, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="the limit is"):
        read_dataset_split(color_dataset_root)
