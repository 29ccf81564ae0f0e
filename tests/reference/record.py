"""Records the outputs of reference implementations, so that the tests do not depend on them.

From the repository root, after `pip install -c constraints.txt imagecorruptions-imaug`:

    python -m tests.reference.record corruptions
    python -m tests.reference.record scores PATH/vqaEval.py --python2 python2.7

The recordings are of imagecorruptions-imaug 1.1.5 (with scikit-image 0.26 and OpenCV 5.1), and of
PythonEvaluationTools/vqaEvaluation/vqaEval.py in GT-Vision-Lab/VQA at commit a013f00, unchanged.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np

from fusevqa.data.corruptions.conditions import CORRUPTIONS, SEVERITIES
from tests.reference import images
from tests.reference.questions import generate_questions

SCORES_PATH = Path(__file__).with_name("vqa_scores.json")
IMAGENET_C_NAMES = {
    "saturation": "saturate",
    "elastic": "elastic_transform",
    "jpeg": "jpeg_compression",
}
# The official script runs unported under Python 2, whose regex and case rules differ from 3's.
PYTHON2_DRIVER = """
import imp, json, sys

class Entries:
    def __init__(self, entries):
        self.qa = dict(enumerate(entries))
    def getQuesIds(self):
        return sorted(self.qa)

output, sys.stdout = sys.stdout, sys.stderr
entries = Entries(json.load(sys.stdin))
scorer = imp.load_source("official", sys.argv[1]).VQAEval(entries, entries, 4)
if entries.qa:
    scorer.evaluate()
scores = [scorer.evalQA[question_id] for question_id in entries.getQuesIds()]
json.dump(dict(totals=scorer.accuracy, scores=scores, contractions=scorer.contractions), output)
"""


def record_corruptions():
    import imagecorruptions

    clean, arrays = np.asarray(images.make_input_image()), {}
    for name in CORRUPTIONS:
        seed_kwargs = {"seed": images.SEED} if name in images.DIFFERENT_RNG_ORDER else {}
        package_name, outputs = IMAGENET_C_NAMES.get(name, name), []
        for severity in SEVERITIES:
            np.random.seed(images.SEED)
            outputs.append(imagecorruptions.corrupt(clean, severity, package_name, **seed_kwargs))
        arrays[f"{name}_changes"] = [
            images.compute_mean_absolute_error(output, clean) for output in outputs
        ]
        if name not in images.DIFFERENT_RNG_ORDER:
            arrays[f"{name}_samples"] = list(map(images.sample_pixels, outputs))
    np.savez_compressed(images.CORRUPTIONS_PATH, **arrays)


def run_official_script(script, python2, questions):
    entries = [
        {
            "question_type": question["question_type"],
            "answer_type": question["answer_type"],
            "answer": question["answer"],
            # Without distinct ids, the script would leave out all equal references at once.
            "answers": [
                {"answer": text, "answer_id": index}
                for index, text in enumerate(question["references"])
            ],
        }
        for question in questions
    ]
    command = [python2, "-B", "-c", PYTHON2_DRIVER, script]
    return json.loads(subprocess.check_output(command, input=json.dumps(entries), text=True))


def record_scores(script, python2):
    # Use the script's contractions, since fusevqa's own list would hide any that it lacks.
    contractions = run_official_script(script, python2, [])["contractions"]
    questions = generate_questions({*contractions, *contractions.values()})
    result = run_official_script(script, python2, questions)
    totals = json.dumps(result["totals"], sort_keys=True)
    lines = ",\n".join(
        json.dumps({**question, "score": score}, separators=(",", ":"))
        for question, score in zip(questions, result["scores"], strict=True)
    )
    SCORES_PATH.write_text(f'{{"totals": {totals},\n"questions": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    subparsers = parser.add_subparsers(dest="recording", required=True)
    subparsers.add_parser("corruptions")
    scores_parser = subparsers.add_parser("scores")
    scores_parser.add_argument("script", help="the official vqaEval.py")
    scores_parser.add_argument("--python2", default="python2.7")
    arguments = parser.parse_args()
    if arguments.recording == "scores":
        record_scores(arguments.script, arguments.python2)
    else:
        record_corruptions()
