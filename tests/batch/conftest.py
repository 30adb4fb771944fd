import pytest
from jobs import read

from chairlift.cli import main
from chairlift.protocol.api import Api


@pytest.fixture
def bodies(monkeypatch):
    """Those of the requests that jobs make."""
    seen, original = [], Api.open
    monkeypatch.setattr(
        Api, "open", lambda api, url, body: seen.append(body) or original(api, url, body)
    )
    return seen


@pytest.fixture
def batch(tiny, tmp_path, capsys):
    """Runs the command in this process, on content saved under `name`."""

    def run(content, *flags, name="in.csv", output="out.jsonl", status=0, read=read):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        arguments = ["batch", tmp_path / name, "-o", tmp_path / output, "--model", tiny]
        arguments += ["--threads", 1, *flags]
        run.status = main(list(map(str, arguments)))
        assert status in (run.status, None), capsys.readouterr().err
        run.out, errors = capsys.readouterr()
        run.printed = run.out + errors
        return read(tmp_path / output) if run.status != 1 else None

    return run
