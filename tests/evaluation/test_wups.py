import itertools

import nltk
import pytest
from nltk.corpus.util import LazyCorpusLoader

from fusevqa.evaluation.wups import Wups
from tests.samples import run_eval_command


@pytest.fixture(scope="module")
def wups(real_data_root):
    nltk.data.path.append(str(real_data_root / "nltk_data"))
    return Wups()


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("car", ["vehicle"], [0.8 / 9, 8 / 9]),
        ("left", ["right"], [10 / 11, 10 / 11]),
        ("black", ["zzz", "white"], [0.9, 0.9]),
        ("The Zzz.", ["car", "zzz"], [1, 1]),
        ("zzz car", ["vehicle zzz"], [0.8 / 9, 8 / 9]),
        ("zzz car", ["car"], [0, 0]),
        ("", ["car"], [0, 0]),
    ],
)
def test_known_values(wups, answer, references, expected):
    assert wups.score_answer(answer, references) == pytest.approx(expected)


def test_similarity_matches_nltk(wups):
    words = "dog cats man woman table pizza red 2 tennis water london person skiing food".split()  # noqa: SIM905
    senses = {word: nltk.corpus.wordnet.synsets(word, "n") for word in words}
    for first, second in itertools.permutations(words, 2):
        pairs = itertools.product(senses[first], senses[second])
        expected = max(sense.wup_similarity(other_sense) for sense, other_sense in pairs)
        assert wups.get_similarity(first, second) == expected


def test_wups_is_reported_with_accuracy(wups, color_dataset_root, tmp_path, capsys):
    (system,) = run_eval_command(color_dataset_root, tmp_path, "prior", "--wups=true")["systems"]
    assert system["wups"]["0.0"] > system["wups"]["0.9"] > system["accuracy"]
    assert "WUPS 0.9" in capsys.readouterr().out


def test_only_wups_requires_wordnet(color_dataset_root, tmp_path, monkeypatch, run_failing_command):
    monkeypatch.setattr(
        nltk.corpus, "wordnet", LazyCorpusLoader("absent", nltk.corpus.CorpusReader)
    )
    assert run_eval_command(color_dataset_root, tmp_path, "prior")["systems"][0]["wups"] is None
    assert "nltk.downloader wordnet" in run_failing_command(
        "eval", "prior", f"--data.root={color_dataset_root}", "--wups=true"
    )
