"""Runs the README's commands and program in order, with small local models as substitutes."""

import re
import shlex
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq
from typer.testing import CliRunner

from raysuite.cli.main import app
from raysuite.data.synthetic import generate_reviews
from raysuite.submission.command import CommandLine
from tests.aspect_reviews import generate_aspect_records, write_records
from tests.external_models import save_external_classifier

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()
# These commands take minutes or need a cluster, so separate tests run them in full.
HELP_ONLY_COMMANDS = ("demo", "reproduce", "submit")


def extract_code_blocks(language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL))


def test_readme_commands_and_program_succeed(shared_ray, textflint, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for seed, name in enumerate(["reviews.csv", "labelled.csv"]):
        pyarrow.csv.write_csv(generate_reviews(60, seed), name)
    for seed, name in enumerate(["new", "2025", "2026"], 2):
        pq.write_table(generate_reviews(30, seed).select(["text"]), f"{name}.parquet")
    write_records(tmp_path / "aspects.jsonl", generate_aspect_records(30))
    (tmp_path / "words.txt").write_text("Tuesday\n")
    external_model = str(save_external_classifier(tmp_path / "classifier"))
    small_model_settings = [f"model.encoder={encoder}", "train.epochs=1"]
    extra_arguments = {
        "run": small_model_settings,
        "train": small_model_settings[1:],
        "sweep": [*small_model_settings, "model.concepts=2", "model.concept_dropout=0"],
        "robustness": ["robustness.max_rows=10", f"textflint.home={textflint.home}"],
        "setup": [f"textflint.home={textflint.home}"],
        "doctor": [f"textflint.home={textflint.home}"],
    }

    lines = re.split(r"\n| && ", extract_code_blocks("sh"))
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line[:9] == "raysuite "]
    assert len(commands) > 15
    for name, *arguments in commands:
        if name == "submit":
            CommandLine.parse(arguments[arguments.index("--") + 1 :])
        arguments = [
            external_model if argument.startswith("distilbert/") else argument
            for argument in arguments
        ]
        arguments += ["--help"] if name in HELP_ONLY_COMMANDS else extra_arguments.get(name, [])
        result = CliRunner().invoke(app, [name, *arguments])
        assert result.exit_code == 0, (name, result.output, result.exception)
        assert (
            name in HELP_ONLY_COMMANDS
            or "--out" not in arguments
            or Path(arguments[arguments.index("--out") + 1]).exists()
        )

    program = extract_code_blocks("python").replace(
        '{"model.', f'{{"model.encoder": "{encoder}", "model.'
    )
    exec(program, namespace := {})
    assert namespace["model"].labels == ["negative", "positive"]


def test_documentation_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page, path, anchor)
