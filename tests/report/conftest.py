"""Browser fixtures, and the reports that the browser tests open."""

import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright

import raysuite
from raysuite.config.schema import TINY_ENCODER


@pytest.fixture(scope="module")
def browser():
    executables = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    executable = next(executables, None)
    if executable is None and not os.environ.get("CI"):
        pytest.skip("no Chromium or Chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def open_page(browser):
    """Return a function that opens a page and asserts that it makes no request and has no error.

    The content security policy is bypassed, so that escaping alone must protect the page.
    """
    page = browser.new_page(bypass_csp=True)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    def open_page(path):
        requests.clear()
        page.goto(path.as_uri())
        assert (requests, errors) == ([path.as_uri()], [])
        assert (
            page.locator("script:not(body > :last-child, #gallery), img, iframe, link").count() == 0
        )
        assert page.title() != "ran"
        return page

    yield open_page
    page.close()


@pytest.fixture
def load_page(browser):
    """Return a function that opens a file in a new tab, under the page's own security policy."""
    pages, errors = [], []

    def load_page(path, width=1280, **options):
        pages.append(page := browser.new_page(viewport={"width": width, "height": 720}, **options))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        return page

    yield load_page
    for page in pages:
        page.close()
    assert not errors


@pytest.fixture(scope="session")
def beauty_run(real_data, shared_ray, tmp_path_factory):
    """A run of a small pretrained encoder on 1,200 real product reviews."""
    directory = tmp_path_factory.mktemp("beauty")
    table = pq.read_table(real_data / "docs/beauty/train.parquet")
    indices = np.random.default_rng(0).permutation(len(table))[:1200]
    pq.write_table(table.take(indices), directory / "reviews.parquet")
    settings = {
        "model": {"encoder": TINY_ENCODER, "concepts": 4},
        "train": {"epochs": 3, "lr": 3e-4},
        "audit.edits": 600,
    }
    raysuite.run(directory / "reviews.parquet", settings, out=directory / "run", quiet=True)
    return directory / "run"


@pytest.fixture(params=["finished_run", "beauty_run"])
def report_path(request, shared_ray):
    """The report of a model of synthetic text, and that of a model of real text."""
    return request.getfixturevalue(request.param) / "report.html"
