"""Test helpers that run `surgnb review` in a subprocess and drive its page in a browser."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest
from numbered_videos import write


def wait_until(condition, timeout=20):
    """Poll `condition()` and return its first true value. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after timeout={timeout} s."
        time.sleep(0.02)
    return value


# While `NAME.lock` exists beside a table, replacing the table fails as it does on Windows when Excel has it open.
SIMULATE_TABLE_LOCKS = """
import os, sys
def reject_locked_table(event, arguments):
    if event == "os.rename" and os.path.exists(f"{arguments[1]}.lock"):
        raise PermissionError(13, "Permission denied", str(arguments[1]))
sys.addaudithook(reject_locked_table)
"""


def read_rows(directory, video):
    """Return the phase, start, end and reviewed mark of each labelled row of `video` in phases.csv."""
    with (directory / "phases.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["video"] == video and row["phase"] != "unlabelled"]
    return [(row["phase"], float(row["start"]), float(row["end"]), row["reviewed"] == "yes") for row in rows]


def create_labels(*starts, reviewed=False, end=30):
    """Return Open, Cut and Close from `starts` until `end` seconds."""
    return [(*row, reviewed) for row in zip(("Open", "Cut", "Close"), starts, (*starts[1:], end), strict=False)]


def write_recording(path, index, seconds=30):
    """Write a recording at 2 fps whose content differs for each `index`."""
    return write(path, range(200 * index, 200 * index + 2 * seconds), fps=2, start=-200 * index)


class ReviewServer:
    """A `surgnb review` subprocess, with an HTTP client for its API."""

    def __init__(self, *arguments, setup=""):
        """Start the server with `arguments`. `setup` is Python code that the process runs first, to inject faults."""
        program = ["-c", f"{setup}\nfrom surgnb.cli.main import main\nmain()"] if setup else ["-m", "surgnb"]
        command = [sys.executable, *program, "review", "--no-browser", *map(str, arguments)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:")
        self.port, self.path = urlsplit(self.url).port, urlsplit(self.url).path

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.communicate()

    def send_request(self, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        response.body = response.read()
        connection.close()
        return response

    def get_json(self, name, **query):
        return json.loads(self.send_request(f"{self.path}api/{name}?{urlencode(query)}").body)

    def post_json(self, name, **body):
        return json.loads(self.send_request(f"{self.path}api/{name}", json.dumps(body)).body)

    def get_page_url(self, video):
        return f"{self.url}operation.html?{urlencode({'video': video})}"


class BrowserTab:
    """The interface that the Chromium and Firefox drivers share."""

    def get_text(self, selector):
        return self.evaluate(f"document.querySelector({json.dumps(selector)})?.textContent ?? ''")

    def wait_until_idle(self):
        """Wait until the frame is on the screen, and the edits are saved."""
        self.wait_for_element("#picture[aria-busy=false]")
        self.wait_for_element("#saved", "Saved")

    def seek_to(self, seconds):
        self.press_keys("g", *str(seconds), "Enter")
        self.wait_until_idle()


class ChromiumTab(BrowserTab):
    """A Chromium tab, driven by Playwright."""

    def __init__(self, page):
        self.page, self.open_url, self.evaluate, self.click = page, page.goto, page.evaluate, page.click

    def wait_for_element(self, selector, text="", timeout=20):
        self.page.locator(selector, has_text=text).first.wait_for(state="attached", timeout=1000 * timeout)

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def type_into(self, locator, text):
        """Click a field and type `text` over its content, key by key."""
        locator.click()
        self.press_keys("ControlOrMeta+a", "Backspace")
        self.page.keyboard.type(text)

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)


class FirefoxTab(BrowserTab):
    """A Firefox tab, driven by Selenium, since Playwright requires a patched build."""

    def __init__(self, driver):
        self.driver, self.open_url = driver, driver.get

    def evaluate(self, script):
        return self.driver.execute_script(f"return {script}")

    def wait_for_element(self, selector, text="", timeout=20):
        script = f"document.querySelector({json.dumps(selector)})?.textContent.includes({json.dumps(text)})"
        wait_until(lambda: self.evaluate(script), timeout)

    def click(self, selector):
        self.driver.find_element("css selector", selector).click()

    def press_keys(self, *keys):
        from selenium.webdriver import ActionChains, Keys

        for key in keys:
            *modifiers, main_key = [
                getattr(Keys, key_name.upper().replace("ARROW", "ARROW_"), key_name) for key_name in key.split("+")
            ]
            actions = ActionChains(self.driver)
            for key_name in modifiers:
                actions.key_down(key_name)
            actions.send_keys(main_key)
            for key_name in modifiers:
                actions.key_up(key_name)
            actions.perform()


@contextmanager
def launch_chromium():
    """Yield a function that opens a tab. On exit, assert that no tab raised an error or sent a request to another host."""
    from playwright.sync_api import sync_playwright

    if not (path := next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)):
        pytest.skip("needs Chromium on the path")
    requests, errors = [], []

    def open_tab(width=1366, height=700):
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        return ChromiumTab(page)

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path).new_context() as context:
        yield open_tab
    assert not errors
    assert not [url for url in requests if not url.startswith(("http://127.0.0.1:", "data:"))]


@contextmanager
def launch_firefox():
    from selenium import webdriver

    if not (path := shutil.which("firefox")) or not (driver_path := shutil.which("geckodriver")):
        pytest.skip("needs firefox and geckodriver on the path")
    os.environ["SE_AVOID_STATS"] = "true"
    options = webdriver.FirefoxOptions()
    options.binary_location = path
    options.add_argument("-headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(driver_path)) as driver:
        driver.set_window_size(1366, 800)
        yield lambda: FirefoxTab(driver)
