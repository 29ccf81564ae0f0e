"""Seeded results and public names equal their recorded values. Names may be added, not removed."""

import json

import pytest

from tests.golden import record

EXPECTED = json.loads(record.VALUES_PATH.read_text())


@pytest.fixture(scope="module")
def backbones(tmp_path_factory):
    return record.save_backbones_without_dropout(tmp_path_factory.mktemp("backbones"))


@pytest.mark.parametrize("name", record.RUNS)
def test_seeded_run_matches_golden_values(name, color_dataset_root, backbones, tmp_path):
    actual, expected = (
        record.record_run(name, color_dataset_root, backbones, tmp_path),
        EXPECTED["runs"][name],
    )
    assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-4)
    assert actual["logits"] == pytest.approx(expected["logits"], abs=1e-3)
    assert actual["answer"] == expected["answer"]
    assert actual["confidence"] == pytest.approx(expected["confidence"], abs=1e-3)
    assert actual["state_dict_keys"] == expected["state_dict_keys"]
    assert set(actual["checkpoint_keys"]) >= set(expected["checkpoint_keys"])


@pytest.mark.real_weights
def test_starter_matches_golden_answers():
    actual, expected = record.record_starter(), EXPECTED["starter"]
    assert actual["answers"] == expected["answers"]
    assert actual["confidences"] == pytest.approx(expected["confidences"], abs=1e-3)


def test_no_flag_is_removed():
    actual = record.record_flags()
    for command, flags in EXPECTED["flags"].items():
        assert set(actual[command]) >= set(flags)


def test_output_files_keep_their_keys_and_columns(color_dataset_root, backbones, tmp_path):
    record.record_run("pooled", color_dataset_root, backbones, tmp_path / "run")
    actual = record.record_output_schemas(
        color_dataset_root, tmp_path / "run", tmp_path / "results"
    )
    assert actual.keys() == EXPECTED["schemas"].keys()
    for name, expected in EXPECTED["schemas"].items():
        if name.endswith(".csv"):
            assert actual[name] == expected
        else:
            assert set(actual[name]) >= set(expected)
