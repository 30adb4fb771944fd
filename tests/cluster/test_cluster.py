import subprocess
import sys

import clusters
import pytest


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", ["local", "node_killed", "replicas"])
def test_on_ray(tiny, encoder, tmp_path, scenario):
    more = [encoder("bert-mean")[0]] if scenario == "replicas" else []
    script = [sys.executable, clusters.__file__, scenario, tiny, tmp_path, *more]
    subprocess.run([*clusters.ISOLATED, *script], check=True)
