"""Fixtures that open report pages, as files, in Chromium."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from conftest import Sandbox, program
from playwright.sync_api import Browser, Page, sync_playwright


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        # Chromium looks up its maker's hosts at every start. The pages are files, so no name need resolve.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=program("chromium"), args=offline)


@pytest.fixture
def visit(browser: Browser) -> Iterator[Callable[..., Page]]:
    """Opens a file. The test fails on a console error, a dialog, or a request for anything but a page beside it."""
    faults: list[object] = []

    def open_page(path: Path, **how: Any) -> Page:
        page = browser.new_page(**how)
        page.on(
            "console", lambda message: faults.append(message.text) if message.type in ("error", "warning") else None
        )
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("dialog", lambda dialog: dialog.dismiss())
        beside = path.parent.as_uri()
        page.on(
            "request", lambda it: None if it.is_navigation_request() and beside in it.url else faults.append(it.url)
        )
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not faults


@pytest.fixture(scope="session")
def day(sample: Sandbox) -> Path:
    """The folder of the sample's nightly report."""
    sample.run("nightly", "--date=2026-03-11", "--out=pages")
    return Path(sample.folder, "pages/2026-03-10")
