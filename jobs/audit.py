"""`raysuite audit` as a Ray job. From the root of the checkout:

ray job submit --working-dir . -- python jobs/audit.py \\
    s3://BUCKET/runs/a s3://BUCKET/corpus --out s3://BUCKET/runs/audit
"""

import sys

from raysuite.cli.main import main

main(["audit", *sys.argv[1:]])
