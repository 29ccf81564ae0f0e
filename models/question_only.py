"""The question-only control: a bag-of-n-grams classifier that ignores the image."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusevqa.console import create_progress_bar
from fusevqa.data.batches import Batch
from fusevqa.data.contamination import TrainingDataIndex
from fusevqa.data.datasets.registry import read_labeled_split
from fusevqa.evaluation.system import Answer, Context, RankingSystem
from fusevqa.models.ranking.calibration import AnswerVocabulary

_MAX_ANSWERS = 3000
_MAX_NGRAMS = 50_000
_HIDDEN_SIZE = 128
_DROPOUT = 0.5
_EPOCHS = 4
_MIN_STEPS = 100
_BATCH_SIZE = 256
_LEARNING_RATE = 1e-2
_IGNORE_INDEX = -100  # The label of an out-of-vocabulary answer, which `cross_entropy` ignores.


class QuestionOnly(RankingSystem):
    """Trains an `NgramClassifier` on the train split when the first question is asked."""

    def __init__(self, context: Context) -> None:
        self.train_split = read_labeled_split(context.data).unify_reference_spellings()
        self.seed = context.seed
        self.trained_on = TrainingDataIndex.from_image_names(self.train_split)
        self.description = {
            "question_only": (
                "A classifier over a question's words and word pairs, trained on the spot on "
                "`train`."
            ),
            "training_questions": len(self.train_split),
            "seed": self.seed,
            "hardware": "CPU",
        }

    def rank(self, batches: Sequence[Batch], top_k: int) -> Iterator[list[list[Answer]]]:
        classifier = self._classifier
        for batch in batches:
            scores = classifier(batch.questions).detach().log_softmax(dim=1).numpy()
            yield classifier.vocabulary.rank(scores, batch.get_choices_per_question(), top_k)

    @cached_property
    def _classifier(self) -> "NgramClassifier":
        questions = self.train_split.get_column("question")
        references = self.train_split.get_column("references")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            classifier = NgramClassifier(questions, references)
            classifier.fit(questions, references)
        return classifier.eval()


class NgramClassifier(nn.Module):
    """Sums the embeddings of a question's unigrams and bigrams, and classifies the result."""

    def __init__(self, questions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
        super().__init__()
        self.ngram_ids = _build_vocabulary(map(_extract_ngrams, questions), _MAX_NGRAMS)
        # An answer counts once per question, regardless of how many annotators gave it.
        self.answer_ids = _build_vocabulary(map(dict.fromkeys, references), _MAX_ANSWERS)
        self.vocabulary = AnswerVocabulary(self.answer_ids)
        self.embeddings = nn.EmbeddingBag(len(self.ngram_ids), _HIDDEN_SIZE, mode="sum")
        nn.init.normal_(self.embeddings.weight, std=0.01)
        self.head = nn.Linear(_HIDDEN_SIZE, len(self.answer_ids))

    def forward(self, questions: Sequence[str]) -> Tensor:
        bags = [
            [self.ngram_ids[ngram] for ngram in ngrams if ngram in self.ngram_ids]
            for ngrams in map(_extract_ngrams, questions)
        ]
        offsets = torch.tensor([0, *accumulate(map(len, bags[:-1]))])
        hidden = self.embeddings(torch.tensor(list(chain(*bags)), dtype=torch.int64), offsets)
        logits: Tensor = self.head(functional.dropout(hidden.tanh(), _DROPOUT, self.training))
        return logits

    def fit(self, questions: Sequence[str], references: Sequence[Sequence[str]]) -> None:
        """Train on random questions, each labeled with a random one of its references."""
        step_count = max(_EPOCHS * len(questions) // _BATCH_SIZE, _MIN_STEPS)
        optimizer = torch.optim.Adam(self.parameters(), _LEARNING_RATE, fused=True)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, step_count)
        with create_progress_bar("Training question_only", step_count, " steps") as bar:
            for _ in range(step_count):
                rows = torch.randint(len(questions), (_BATCH_SIZE,)).tolist()
                targets = [
                    references[row][int(uniform * len(references[row]))]
                    for row, uniform in zip(rows, torch.rand(_BATCH_SIZE).tolist(), strict=True)
                ]
                labels = [self.answer_ids.get(target, _IGNORE_INDEX) for target in targets]
                logits = self([questions[row] for row in rows])
                optimizer.zero_grad()
                functional.cross_entropy(logits, torch.tensor(labels), reduction="sum").backward()
                optimizer.step()
                scheduler.step()
                bar.update()


def _extract_ngrams(question: str) -> list[str]:
    words = ["^", *re.findall(r"\w+", question.lower())]  # "^" marks the start of the question.
    return [*words, *map(" ".join, pairwise(words))]


def _build_vocabulary(documents: Iterable[Iterable[str]], max_size: int) -> dict[str, int]:
    """Map the `max_size` most frequent terms to their rank."""
    counts = Counter(chain.from_iterable(documents))
    return {term: index for index, (term, _) in enumerate(counts.most_common(max_size))}
