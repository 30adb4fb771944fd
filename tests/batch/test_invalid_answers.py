"""An answer that breaks its schema fails its row."""

import json


def test_a_row_whose_answer_breaks_the_schema_fails_and_says_why(batch, tmp_path):
    never = {"type": "string", "pattern": "^ab(?<!ab)$"}  # its grammar writes "ab"
    (schema := tmp_path / "schema.json").write_text(json.dumps(never))
    rows = batch("text\na\nb\n", "--prompt", "{text}", "--schema", schema, status=None)
    assert batch.status and len(rows) == 2
    assert all("breaks pattern" in row["error"] and not row.get("answer") for row in rows)
