"""Open WebUI in a headless Chromium. Each test leaves a screenshot."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.frontends.common import INSTALLS, THINKING
from tests.frontends.open_webui import serving
from tests.support.harness import HELLO_TEXT, eventually

SCREENSHOTS = INSTALLS / "screenshots"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def tab(tmp_path_factory, url, hello, thinker, endless):
    """A tab of the first user, who is the administrator."""
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert program, f"none of {', '.join(BROWSERS)} is on PATH"
    expect.set_options(timeout=PATIENCE_MS)
    with serving(tmp_path_factory.mktemp("open-webui"), url) as site, sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=program).new_page(base_url=site)
        tab.set_default_timeout(PATIENCE_MS)
        account = {"name": "Ada", "email": "ada@example.com", "password": "of-the-tests"}
        token = tab.request.post("/api/v1/auths/signup", data=account).json()["token"]
        tab.add_init_script(f"localStorage.token = '{token}'")
        settings = {"ui": {"showChangelog": False}}
        assert tab.request.post("/api/v1/users/user/settings/update", data=settings).ok
        with_tools = {"params": {}, "meta": {"capabilities": {"builtin_tools": True}}}
        model = {"id": thinker, "name": thinker, **with_tools}
        assert tab.request.post("/api/v1/models/create", data=model).ok
        yield tab


@pytest.fixture
def page(tab, request):
    tab.goto("/")
    yield tab
    tab.screenshot(path=SCREENSHOTS / f"{request.node.name}.png")


def say(page, text):
    """Gives the reply's place on the page."""
    page.locator("#chat-input").fill(text)
    page.keyboard.press("Enter")
    expect(page.get_by_role("log")).to_contain_text(text)
    return page.get_by_role("log").get_by_role("listitem").last


def pick(page, model):
    page.get_by_role("button", name="Selected model").click()
    page.get_by_role("option", name=model).click()
    expect(page.get_by_role("button", name=f"Selected model: {model}")).to_be_visible()


def stop_button(page):
    return page.get_by_role("button", name="Stop", exact=True)


def test_a_model_without_tools_is_picked_and_chats(page, hello):
    pick(page, hello)
    for text in ("Good morning", "Say it again"):
        expect(say(page, text)).to_contain_text(HELLO_TEXT)
        expect(stop_button(page)).to_be_hidden()
    expect(page.get_by_role("log").get_by_text(HELLO_TEXT)).to_have_count(2)


def test_a_model_with_the_built_in_tools_thinks_and_answers(page, server, thinker):
    pick(page, thinker)
    reply = say(page, "Good morning")
    expect(reply).to_contain_text(HELLO_TEXT)
    expect(reply).not_to_contain_text(THINKING)
    reply.get_by_text("Thought for").click()
    expect(reply.get_by_text(THINKING)).to_be_visible()
    # A token is a byte here, and only the tools' schemas are this long.
    assert eventually(lambda: re.search(rf"model={thinker} .*prompt_tokens=\d{{5}}", server.log))


def test_a_reply_is_stopped_midway_and_its_slot_is_freed(page, server, endless):
    pick(page, endless)
    reply = say(page, "Good morning")
    expect(reply).to_contain_text("tick tock tick")
    assert server.busy_slots()
    stop_button(page).click()
    expect(stop_button(page)).to_be_hidden()
    assert eventually(lambda: re.search(rf"model={endless} .*reason=cancelled", server.log))
    # The chat's title is asked of the same model, for a thousand tokens.
    assert eventually(lambda: not server.busy_slots(), PATIENCE_MS / 1000)
    expect(reply).to_contain_text("tick tock tick")
