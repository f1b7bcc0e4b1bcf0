"""`raysuite robustness` as a Ray job. From the root of the checkout:

ray job submit --working-dir . -- python jobs/robustness.py \\
    s3://BUCKET/runs/a s3://BUCKET/test.csv --out s3://BUCKET/runs/robustness
"""

import sys

from raysuite.cli.main import main

main(["robustness", *sys.argv[1:]])
