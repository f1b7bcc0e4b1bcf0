import gc
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import settings

import raysuite
from raysuite.config.command_settings import TextFlintSettings
from raysuite.data.synthetic import generate_reviews
from raysuite.perturbation.textflint_environment import TextFlintEnvironment
from tests.aspect_reviews import generate_aspect_records, write_records
from tests.commands import CPU_SHARING_ENVIRONMENT
from tests.markup import MARKUP_LABEL, MARKUP_NAME, SCRIPT_MARKUP

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A test that is slow for another reason declares `pytest.mark.slow` itself.
SLOW_FIXTURES = {"browser", "cluster", "ray_session", "real_data", "shared_ray", "textflint"}
GROUP_ORDER = {"slow": 0, "shared_ray": 2}  # each other module's group has the rank 1


def pytest_addoption(parser):
    parser.addoption("--all-faults", action="store_true", help="Run every seeded kill sequence.")
    parser.addoption(
        "--separate-networks", action="store_true", help="Give each test machine its own network."
    )


def pytest_configure(config):
    """Set the environment variables that every process of the tests inherits."""
    # Subprocesses import this checkout's raysuite, and Ray workers run test functions.
    python_paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, python_paths))
    os.environ |= CPU_SHARING_ENVIRONMENT


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects tests
def pytest_collection_modifyitems(items):
    """Mark the tests that use `SLOW_FIXTURES` as slow, and group and order all tests.

    A test can start its own Ray only before the shared Ray exists, so the tests on the shared Ray
    come last. pytest-xdist runs each group in one process, and starts the groups in this order.
    """
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(select_group(item)))
    items.sort(key=lambda item: GROUP_ORDER.get(select_group(item), 1))


def pytest_collection_finish():
    """Exclude the imported libraries from garbage collection, which would take 0.5 s each time."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # otherwise triton reports its frozen objects as leaks on exit


def select_group(item):
    """Return the name of the group of tests whose fixtures `item` shares."""
    if "shared_ray" in item.fixturenames:
        return "shared_ray"
    return "slow" if item.get_closest_marker("slow") else item.nodeid.partition("::")[0]


@pytest.fixture(scope="session")
def shared_ray():
    """The product's own embedded Ray, which stays on loopback."""
    from tests.forked_workers import fork_ray_workers

    with fork_ray_workers(), raysuite.session({"cluster.cpus": 2}):
        yield


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    from tests.tiny_models import save_tiny_encoder

    return save_tiny_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    """Review splits with a label that looks like markup, an empty text and an overlong text."""
    directory = tmp_path_factory.mktemp("reviews")
    for name, row_count, seed in [("train", 401, 1), ("dev", 37, 2), ("test", 53, 3)]:
        table = generate_reviews(row_count, seed).to_pydict()
        table["label"] = [
            MARKUP_LABEL if label == "negative" else label for label in table["label"]
        ]
        table["text"][3] = " "
        table["text"][4] = f"An awful {name} lamp. " * 40
        if name == "test":
            table["text"] = [
                text.strip() and f"{SCRIPT_MARKUP}<br />{text}" for text in table["text"]
            ]
        pq.write_table(pa.table(table), directory / f"{name}.parquet")
    return directory


@pytest.fixture(scope="session")
def finished_run(shared_ray, encoder, reviews, tmp_path_factory):
    """The directory of a complete `run` on two workers under ZeRO 3."""
    output_directory = tmp_path_factory.mktemp("runs") / "run"
    overrides = {
        "data": {"dev": reviews / "dev.parquet", "test": reviews / "test.parquet"},
        "model": {"encoder": encoder, "concepts": 3, "encoder_dropout": 0, "windows": 1},
        "train": {"epochs": 12, "lr": 4e-3, "head_lr": 3e-3, "diversity_weight": 0.2},
        "train.head_steps": 0,  # a random encoder gives the head nothing to learn from
        "train.eval_steps": 52,
        "cluster.workers": 2,
        "deepspeed.zero_stage": 3,
    }
    raysuite.run(reviews / "train.parquet", overrides, out=output_directory, quiet=True)
    return output_directory


@pytest.fixture(scope="session")
def repaired_run(finished_run, reviews):
    """The directory of `finished_run` after an `insertion` repair for its planted shortcut."""
    (words_path := finished_run.parent / "words.txt").write_text("Tuesday\n")
    settings = {
        "repair": {"model": finished_run, "words": words_path, "method": "insertion"},
        "train": {"epochs": 16, "lr": 4e-3, "head_lr": 3e-3},
    }
    raysuite.run(
        reviews / "train.parquet", settings, out=words_path.with_name("repaired"), quiet=True
    )
    return words_path.with_name("repaired")


@pytest.fixture(scope="session")
def aspect_run(shared_ray, encoder, tmp_path_factory):
    """A complete `run` of BERT-SPC with IEGA on half of the rows. Its parent holds the data."""
    directory = tmp_path_factory.mktemp("aspects")
    train_path = write_records(directory / "train.jsonl", generate_aspect_records(300))
    overrides = {
        "data.test": write_records(directory / "test.jsonl", generate_aspect_records(30, seed=1)),
        "model.encoder": encoder,
        "train": {"epochs": 12, "lr": 1e-2, "head_lr": 1e-2, "eval_steps": 1000},
        "iega.fraction": 0.5,
    }
    raysuite.run(train_path, overrides, out=directory / "run", quiet=True)
    return directory / "run"


@pytest.fixture(scope="session")
def real_data():
    if "RAYSUITE_DATA" not in os.environ:
        pytest.skip("RAYSUITE_DATA does not name a directory of real corpora")
    return Path(os.environ["RAYSUITE_DATA"])


@pytest.fixture(scope="session")
def frozen_config(encoder, reviews):
    return {
        "data": {name: reviews / f"{name}.parquet" for name in ("train", "dev", "test")},
        "model": {"encoder": encoder, "freeze_encoder": True},
        # The shuffle window is smaller than the corpus, which triggers the global shuffle.
        "train": {"epochs": 3, "head_lr": 1e-2, "shuffle_rows": 128},
        "score.block_rows": 100,
    }


@pytest.fixture(scope="session")
def frozen_sweep(shared_ray, frozen_config, tmp_path_factory):
    """A sweep of SAN and AAN heads on cached hidden states. A third of its points are invalid."""
    output_directory = tmp_path_factory.mktemp("sweeps") / "frozen"
    space = {
        "model.head": ["san", "aan"],
        "model.concepts": [2, 3],
        "model.concept_dropout": [0, 0.3],
        "model.max_length": [64, 9999, 20],
    }
    sweep = {"space": space, "objective": "coherence", "constraint": "accuracy", "tolerance": 0.03}
    raysuite.sweep(frozen_config, {"sweep": sweep}, out=output_directory, quiet=True)
    return output_directory


@pytest.fixture(scope="session")
def aspect_sweep(aspect_run):
    """A sweep that includes the settings of `aspect_run`, and a dataset whose name is markup."""
    second_dataset_path = write_records(
        aspect_run.parent / f"{MARKUP_NAME}.jsonl", generate_aspect_records(40, seed=2)
    )
    space = {
        "iega.fraction": [0, 0.5],
        "data.train": [aspect_run.parent / "train.jsonl", second_dataset_path],
    }
    output_directory = aspect_run.parent / "sweep"
    # A single concurrent trial has two threads, like the run. At this learning rate, different
    # rounding would change the result.
    sweep = {"space": space, "seeds": 2, "objective": "mrr", "concurrency": 1}
    raysuite.sweep(aspect_run / "config.yaml", {"sweep": sweep}, out=output_directory, quiet=True)
    return output_directory


@pytest.fixture(scope="session")
def textflint():
    """The real TextFlint environment that `raysuite setup` installed."""
    environment = TextFlintEnvironment.from_settings(TextFlintSettings())
    if environment.find_missing_component() and not os.environ.get("CI"):
        pytest.skip("TextFlint is not set up: run `raysuite setup`")
    return environment


@pytest.fixture(scope="session")
def aspect_robustness(textflint, aspect_run, aspect_sweep):
    """The output directory of all default robustness tests on two aspect models."""
    directory, models = aspect_run.parent, [aspect_run, aspect_sweep / "best"]
    settings = {"robustness.cache": directory / "cache"}
    raysuite.robustness(
        models, directory / "test.jsonl", settings, out=directory / "robust", quiet=True
    )
    return directory / "robust"
