"""Health, metrics and the live page."""

import base64
import http.client
import shutil
import threading
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from hazehawk.client import Client
from hazehawk_bench.rig import PATIENCE_S, Served, camera_table
from hazehawk_data.degrade import degrade
from support import needs_program

NAME = '<img src=x onerror="document.title=1">&é'
TOKEN = "sixteen-letters-é"
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def get(daemon, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(daemon.url).netloc, timeout=PATIENCE_S)
    connection.request("GET", path, headers=headers)
    reply = connection.getresponse()
    return reply.status, reply.read().decode()


def test_metrics_parse_and_other_sites_cannot_read_the_daemon(tmp_path, image):
    with (
        Served(tmp_path, camera_table(NAME, "push")) as daemon,
        Client(daemon.frames_path, NAME, PATIENCE_S) as client,
    ):
        for _ in range(3):
            client.push(image)
            client.receive()
        families = text_string_to_metric_families(get(daemon, "/metrics")[1])
        samples = {sample.name: sample for family in families for sample in family.samples}
        assert samples["hazehawk_frames_total"][1:3] == ({"camera": NAME}, 3)
        assert get(daemon, "/health", Host="rebound.example")[0] == 403
        assert get(daemon, "/health", Host="[")[0] == 400
        assert get(daemon, "/../flight.toml")[0] == get(daemon, "/view.jpg?camera=x")[0] == 404


@needs_program("chromium")
def test_the_page_needs_its_token_shows_video_and_keeps_names_as_text(tmp_path, image):
    tables = (
        camera_table(NAME, "push", 640) + f'[http]\nlisten = "127.0.0.1:0"\ntoken = "{TOKEN}"\n'
    )
    hazy, stop = degrade(image, "haze"), threading.Event()

    def film():
        with Client(daemon.frames_path, NAME, PATIENCE_S) as client:
            while not stop.wait(0.1):
                client.push(np.roll(hazy, client.push(hazy) % 9 + 1, 1))

    with Served(tmp_path, tables) as daemon, sync_playwright() as playwright:
        for path in ("/", "/health", "/metrics", "/view.jpg"):
            assert get(daemon, path)[0] == get(daemon, path, Authorization="Bearer no")[0] == 401
        assert get(daemon, "/health", Authorization=f"Bearer {TOKEN}".encode())[0] == 200
        login = base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
        assert get(daemon, "/health", Authorization=f"Basic {login}")[0] == 200

        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=BROWSER_FLAGS
        )
        page = browser.new_page(http_credentials={"username": "pilot", "password": TOKEN})
        errors = []
        page.on("pageerror", errors.append)
        expect.set_options(timeout=1e3 * PATIENCE_S)
        page.goto(daemon.url)
        expect(page.locator(".status")).to_have_text("no video")
        (camera := threading.Thread(target=film, daemon=True)).start()
        expect(page.locator("img")).to_have_js_property("naturalWidth", 1280)
        expect(page.locator(".status")).to_have_text("ok")
        expect(page.locator(".figures")).to_contain_text("FPS")
        expect(page.locator(".objects")).to_contain_text("car")
        page.screenshot(path=tmp_path / "page.png")
        assert (page.inner_text("h2"), page.title(), errors) == (NAME, "hazehawk", [])
        stop.set()
        camera.join()
        daemon.process.kill()
        expect(page.locator(".status")).to_have_text("unknown")
        assert TOKEN not in daemon.log


def test_an_unwatched_preview_never_touches_the_picture(pipeline, image, monkeypatch):
    from hazehawk.daemon.preview import Preview

    result = pipeline.process(image)
    monkeypatch.setattr(type(result.picture), "bgr", lambda *_: pytest.fail("it was scaled"))
    Preview().offer(result)
