import numpy as np
import pytest
import torch
from torch.nn import functional

from fusevqa.models.fusion.fusions.answer_scores import (
    MASKED_SCORE,
    MAX_SCORED_TOKENS,
    AnswerScores,
)
from fusevqa.models.fusion.fusions.classifier import (
    AnswerScorer,
    VocabularyEntry,
    build_vocabulary_entries,
)
from fusevqa.models.fusion.fusions.initialization import list_most_frequent_answers
from fusevqa.models.fusion.tensors import Padded
from tests.samples import build_tiny_model, read_dataset_split

EOS, TOKEN_COUNT = 0, 5


def build_scorer(vocabulary, size):
    scorer = AnswerScorer(size, hidden_size=4, view_count=3, width=6)
    scorer.add_answers([VocabularyEntry(entry, entry[:-1], torch.randn(6)) for entry in vocabulary])
    return scorer


def sample_scores(scorer, questions):
    scores, gate = torch.randn(questions, len(scorer.prior)), torch.randn(questions, 1)
    return AnswerScores(scores, scorer.token_ids, scorer.first_alike, gate)


@pytest.mark.parametrize("seed", range(20))
def test_token_distribution_is_a_mixture_of_classifier_and_decoder(seed):
    generator = np.random.default_rng(seed)

    def sample_answer():
        length = generator.choice([0, 1, 2, 3, MAX_SCORED_TOKENS + 2])
        return (*generator.integers(1, 3, length).tolist(), EOS)

    unique = {entry[:MAX_SCORED_TOKENS]: entry for entry in (sample_answer() for _ in range(9))}
    vocabulary = list(unique.values())
    scorer, targets = build_scorer(vocabulary, 12), [sample_answer(), sample_answer(), *vocabulary]
    scores = sample_scores(scorer, len(targets))
    logits = 3 * torch.randn(sum(map(len, targets)), TOKEN_COUNT) - 100
    decoder_probabilities, expected = iter(logits.softmax(dim=1)), []
    for weights, gate, tokens in zip(scores.scores.exp(), scores.gate, targets, strict=True):
        for step in range(len(tokens)):
            classifier_probabilities = torch.zeros(TOKEN_COUNT)
            for entry, weight in zip(unique, weights, strict=False):
                if len(entry) > step and entry[:step] == tokens[:step]:
                    classifier_probabilities[entry[step]] += weight
            mixture_weight = gate.sigmoid() * classifier_probabilities.any()
            expected.append(
                next(decoder_probabilities).lerp(
                    functional.normalize(classifier_probabilities, 1, 0), mixture_weight
                )
            )
    mixed = scores.mix_teacher_forced(logits, Padded.from_token_ids(targets)).softmax(dim=1)
    torch.testing.assert_close(mixed, torch.stack(expected), atol=1e-4, rtol=1e-3)


def test_saturated_gate_gives_the_classifier_probability():
    vocabulary = [(1, EOS), (1, 2, EOS), (1, 2, 2, EOS), (3, EOS)]
    scores = sample_scores(build_scorer(vocabulary, 4), 4)._replace(gate=torch.full((4, 1), 30.0))
    answers = Padded.from_token_ids(vocabulary)
    logits = scores.mix_teacher_forced(torch.randn(11, TOKEN_COUNT), answers)
    loss = functional.cross_entropy(logits, answers.unpadded(), reduction="sum") / 4
    torch.testing.assert_close(loss, scores.compute_loss(answers))


def test_suppressed_tokens_and_masked_answers_get_no_offset():
    scores = sample_scores(build_scorer([(1, EOS), (2, EOS), (3, 4, EOS)], 3), 1)
    scores.scores[0, 2] = MASKED_SCORE
    logits = torch.randn(3, TOKEN_COUNT)
    logits[:, 1] = -torch.inf
    mixed = scores.mix_teacher_forced(logits, Padded.from_token_ids([(3, 4, EOS)]))
    assert (mixed != logits).nonzero().tolist() == [[0, 2]]


def test_extreme_scores_have_finite_gradients():
    scores = sample_scores(build_scorer([(1, EOS), (2, EOS)], 3), 1)
    extreme_scores = torch.tensor([[300.0, -300.0, 0.0]], requires_grad=True)
    logits = (100 * torch.randn(5, TOKEN_COUNT)).requires_grad_()
    answers = Padded.from_token_ids([(2, 3, 3, 3, EOS)])
    mixed = scores._replace(scores=extreme_scores).mix_teacher_forced(logits, answers)
    functional.cross_entropy(mixed, answers.unpadded()).backward()
    assert extreme_scores.grad.isfinite().all()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("seed", range(10))
def test_mention_is_a_contiguous_span_of_the_question(seed):
    generator = np.random.default_rng(seed)
    texts = {"".join(generator.choice(list("123"), generator.integers(7))) for _ in range(30)}
    answers = sorted(texts)
    questions = [
        "".join(generator.choice(list("0123"), generator.integers(1, 12))) for _ in range(20)
    ]
    scorer = build_scorer([[*map(int, entry), EOS] for entry in answers], 40)
    mentions = scorer.find_mentions(
        Padded.from_token_ids([[*map(int, text)] for text in questions], 16, pad_value=1)
    )
    expected = [[0 < len(entry) <= 4 and entry in text for entry in answers] for text in questions]
    assert mentions[:, : len(answers)].tolist() == expected
    assert not mentions[:, len(answers) :].any()


def test_mentions_are_case_insensitive():
    model = build_tiny_model(kind="grounded")
    preprocessor, scorer = model.preprocessor, model.fusion.scorer
    scorer.add_answers(
        build_vocabulary_entries(["Gas", "oil", "as"], torch.randn(3, 32), preprocessor)
    )
    mentions = scorer.find_mentions(
        preprocessor.tower_questions(["Is it gas or OIL?", "Is it coal?"])
    )
    assert mentions[:, :3].tolist() == [[True, True, False], [False, False, False]]


def test_new_answers_evict_the_last_and_preserve_other_scores():
    scorer = build_scorer([[1, EOS], [2, EOS], [3, EOS]], 3)
    for weight in scorer.parameters():
        torch.nn.init.normal_(weight)
    inputs = torch.randn(2, 4), torch.randn(2, 3, 6), Padded.from_token_ids([[3, 2], [1]])
    before = scorer(*inputs).scores
    scorer.add_answers([VocabularyEntry([token, EOS], [token], torch.randn(6)) for token in (4, 3)])
    assert scorer.token_ids[:, 0].tolist() == [4, 3, 1]
    torch.testing.assert_close(scorer(*inputs).scores[:, 1:], before[:, [2, 0]])
    assert (scorer.prior[0], scorer.visual_weight[0]) == (0, 1)


def test_untrained_scorer_prefers_the_answer_most_similar_to_the_image():
    scorer = build_scorer([[token, EOS] for token in range(1, 5)], 9)
    scorer.vectors[:4] = torch.eye(6)[:4]
    views = (torch.eye(6)[:4] + 3)[:, None].expand(-1, 3, -1)
    scorer.standardize(views)
    scores = scorer(torch.randn(4, 4), views, Padded.from_token_ids([[0]] * 4)).scores[:, :4]
    assert scores.argmax(dim=1).tolist() == [0, 1, 2, 3]


def test_references_of_a_question_share_one_vote(color_dataset_root):
    answers = list_most_frequent_answers(read_dataset_split(color_dataset_root, "train"), 100)
    assert answers[0] == "no"
    assert answers[-3:] == ["2", "one", "a bright one"]
    assert (
        list_most_frequent_answers(read_dataset_split(color_dataset_root, "train"), 2)
        == answers[:2]
    )


def test_first_of_long_answers_with_a_common_prefix_is_kept():
    scorer, vectors = AnswerScorer(2, hidden_size=4, view_count=3, width=2), torch.eye(2)
    long_answers = [[1] * MAX_SCORED_TOKENS + [last, EOS] for last in (2, 3)]
    scorer.add_answers(list(map(VocabularyEntry, long_answers, long_answers, vectors)))
    assert scorer.vectors.tolist() == [[1, 0], [0, 0]]


def test_classifier_loss_ignores_out_of_vocabulary_answers():
    long = (*[2] * MAX_SCORED_TOKENS, 1, EOS)
    scorer = build_scorer([(1, 2, EOS), (1, EOS), long], 5)
    scores = sample_scores(scorer, 4)
    targets = Padded.from_token_ids([(1, EOS), (1, 2, 2, EOS), long, (1, 2, EOS)])
    expected = -scores.scores.log_softmax(dim=1)[[0, 2, 3], [1, 2, 0]].sum() / 4
    torch.testing.assert_close(scores.compute_loss(targets), expected)
