import pytest
from apis import prepare_rows_here
from jobs import read

from chairlift.cli import main


@pytest.fixture
def bodies(monkeypatch):
    """Those of the requests that jobs make."""
    return prepare_rows_here(monkeypatch)


@pytest.fixture
def batch(tiny, tmp_path, capsys, bodies):
    """Runs the command in this process, with no worker, on content saved under `name`."""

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
