# Predicts the most frequent training answer for each question type. It ignores the image.
class_path: fusevqa.models.controls.CommonestAnswer
