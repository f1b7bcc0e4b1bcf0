"""`raysuite train` as a Ray job. From the root of the checkout:

ray job submit --working-dir . -- python jobs/train.py \\
    train.yaml --out s3://BUCKET/runs/train
"""

import sys

from raysuite.cli.main import main

main(["train", *sys.argv[1:]])
