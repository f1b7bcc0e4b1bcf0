"""The layout of the JSON files that commands write."""

from raysuite.storage.atomic import read_json, write_json


def test_write_json_puts_each_integer_list_on_one_line(tmp_path):
    content = {"confusion": [[10, 0], [3, 7]], "text": "[\n 1,\n 2\n]", "mixed": [1, "2, 3", 0.5]}
    write_json(path := tmp_path / "summary.json", content)
    assert read_json(path) == content
    assert '"confusion": [\n    [10,0],\n    [3,7]\n  ]' in path.read_text()
