import subprocess
import sys

import clusters
import pytest

# With a process namespace too, nothing of Ray's can outlive the test.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("scenario", ["local", "node_killed", "replicas"])
def test_on_ray(tiny, encoder, tmp_path, scenario):
    more = [encoder("bert-mean")[0]] if scenario == "replicas" else []
    script = [sys.executable, clusters.__file__, scenario, tiny, tmp_path, *more]
    subprocess.run([*ISOLATED, *script], check=True)
