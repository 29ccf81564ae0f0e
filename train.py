"""python train.py --config configs/vqav2.yaml --data.root DIR --run_dir checkpoints/mine"""

import sys

from fusevqa.commands.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
