# A small question-only classifier, fitted to the train split at evaluation time.
class_path: fusevqa.models.question_only.QuestionOnly
