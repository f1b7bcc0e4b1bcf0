"""`raysuite sweep` as a Ray job. From the root of the checkout:

ray job submit --working-dir . -- python jobs/sweep.py \\
    sweep.yaml --out s3://BUCKET/runs/sweep
"""

import sys

from raysuite.cli.main import main

main(["sweep", *sys.argv[1:]])
