"""Headless Chromium, which can reach nothing but loopback."""

import shutil

import pytest
from selenium import webdriver

_FLAGS = [
    "--headless=new",
    # Containers have neither the privileges for the sandbox, much shared memory, nor a GPU for Plotly's WebGL.
    "--no-sandbox",
    "--disable-dev-shm-usage",
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def chromium(*flags, downloads=None):
    # With both paths given, Selenium neither downloads a browser nor sends statistics.
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.fail("These tests need chromium and chromedriver on PATH: apt-get install chromium chromium-driver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in (*_FLAGS, *flags):
        options.add_argument(flag)
    if downloads:
        options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
