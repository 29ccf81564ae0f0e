"""python eval.py checkpoints/mine configs/zero_shot.yaml --data.root DIR --out results/"""

import sys

from fusevqa.commands.main import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
