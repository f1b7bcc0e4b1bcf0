import json
import subprocess
import sys

import pytest

from raysuite import UserError
from raysuite.submission.client import VERSION_SCRIPT, compare_versions


@pytest.mark.slow
@pytest.mark.parametrize(("name", "other_version"), [("Python", "3.10.12"), ("Ray", "2.47.1")])
def test_compare_versions_rejects_minor_mismatch_and_accepts_patch_mismatch(name, other_version):
    versions = json.loads(subprocess.check_output([sys.executable, "-c", VERSION_SCRIPT]))
    minor_version = versions[name].rpartition(".")[0]
    compare_versions(versions | {name: f"{minor_version}.99"})
    with pytest.raises(UserError, match=f"{name} {other_version}.*needs.*{name} {minor_version}"):
        compare_versions(versions | {name: other_version})
