"""`raysuite check` as a Ray job. From the root of the checkout:

ray job submit --working-dir . -- python jobs/check.py \\
    cluster.workers=8 --out s3://BUCKET/runs/check
"""

import sys

from raysuite.cli.main import main

main(["check", *sys.argv[1:]])
