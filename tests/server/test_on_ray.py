import subprocess
import sys

import clusters
import pytest


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", ["served_locally", "exposed"])
def test_a_local_cluster(tiny, tmp_path, scenario):
    script = [sys.executable, clusters.__file__, scenario, tiny, tmp_path]
    subprocess.run([*clusters.ISOLATED, *script], check=True)
