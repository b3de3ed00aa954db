"""Drives the web page in headless Chromium."""

import os
import shutil
import time

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys

TIMEOUT_SECONDS = 60
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DRIVER = shutil.which("chromedriver")
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--blink-settings=primaryHoverType=2,primaryPointerType=4",  # Emulates a mouse.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def start_chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    # Chromium's sandbox cannot start as root.
    for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    options.timeouts = {"script": 5 * TIMEOUT_SECONDS * 1000}  # Some scripts render many texts.
    # Naming the driver keeps Selenium from downloading one.
    return webdriver.Chrome(options, webdriver.ChromeService(DRIVER))


def until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        try:
            if result := condition():
                return result
        except StaleElementReferenceException:
            pass
        time.sleep(0.01)
    raise TimeoutError(f"the wait at line {condition.__code__.co_firstlineno} never ended")


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, url):
        self.driver.get(url)
        self.wait_for_plan()
        return self

    def reload(self):
        self.driver.refresh()
        self.wait_for_plan()

    def wait_for_plan(self):
        until(lambda: self.texts("#memory-brief") != ["Memory"])

    def emulate(self, width=1280, height=800, scheme="light", phone=False, scale=1):
        send = self.driver.execute_cdp_cmd
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": phone}
        send("Emulation.setDeviceMetricsOverride", size)
        send("Emulation.setTouchEmulationEnabled", {"enabled": phone})
        preference = {"name": "prefers-color-scheme", "value": scheme}
        send("Emulation.setEmulatedMedia", {"features": [preference]})

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        """Returns the texts of the visible elements that match, once Markdown has been rendered."""
        script = """return (async () => {
            while (document.querySelector('.markdown[aria-busy]'))
                await new Promise((resolve) => setTimeout(resolve));
            return [...document.querySelectorAll(arguments[0])]
                .filter((element) => element.checkVisibility()).map((element) => element.innerText);
        })()"""
        return self.run(script, selector)

    def text(self, selector):
        return until(lambda: self.texts(selector))[-1]

    def click(self, name, within="body"):
        """Clicks the last visible button of that name."""
        script = """return [...document.querySelectorAll(`${arguments[1]} button`)].findLast(
            (it) => it.checkVisibility() && (it.ariaLabel ?? it.innerText) === arguments[0])"""
        until(lambda: self.run(script, name, within)).click()

    def press(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def paste(self, text):
        """Replaces the text of the focused field."""
        self.run("document.activeElement.select()")
        self.driver.execute_cdp_cmd("Input.insertText", {"text": text})

    def send(self, text):
        self.run("document.getElementById('prompt').focus()")
        self.paste(text)
        self.press(Keys.ENTER)

    def wait_for_answer(self):
        until(lambda: not self.texts("#stop"))
        return self.texts(".answer")[-1]

    def ask(self, text):
        self.send(text)
        return self.wait_for_answer()

    def configure(self, **values):
        self.click("Settings")
        script = """for (const [name, value] of Object.entries(arguments[0]))
            document.forms['settings-form'].elements[name].value = value"""
        self.run(script, values)
        self.click("Save")

    def faults(self):
        """Returns the script errors and content policy violations since the last call."""
        entries = self.driver.get_log("browser")
        return [entry["message"] for entry in entries if entry["source"] != "network"]
