"""Drives the page in headless Chromium, on its software WebGPU adapter. Run `examples/web/build` first.

usage: test.py SITE [--screenshots FOLDER] [--model FOLDER]
"""

import argparse
import functools
import http.server
import json
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Page, Playwright, Route, expect, sync_playwright

TINY_MODEL = Path(__file__).parents[2] / "tests/models/fixtures/qwen3_5_int4"
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
# The cores may be shared with a build, so only a hang is to fail.
WEBGPU += ["--disable-gpu-watchdog"]
PATIENCE_MS = 1_500_000


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def visit(playwright: Playwright, address: str, flags: list[str]) -> Iterator[Page]:
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "there is no Chromium on PATH"
    with playwright.chromium.launch(executable_path=path, args=flags) as browser:
        page = browser.new_page(viewport={"width": 1240, "height": 1900})
        page.on("console", lambda message: print(f"console: {message.text}"))
        page.route("https://huggingface.co/**", hub)
        page.goto(address)
        expect(page.locator("#device")).not_to_contain_text("Loading", timeout=PATIENCE_MS)
        yield page


def hub(route: Route) -> None:
    """Stands in for the hub, with the tiny model as `tiny/sharded`, behind an index."""
    index = {"weight_map": {"a": "part.safetensors", "b": "part.safetensors"}}
    files = {
        "config.json": (TINY_MODEL / "config.json").read_bytes(),
        "model.safetensors.index.json": json.dumps(index).encode(),
        "part.safetensors": (TINY_MODEL / "model.safetensors").read_bytes(),
    }
    body = files.get(route.request.url.removeprefix("https://huggingface.co/tiny/sharded/resolve/main/"))
    route.fulfill(status=200 if body else 404, body=body or b"", headers={"Access-Control-Allow-Origin": "*"})


def submit(page: Page, tab: str, outcome: str = "passed", **fields: str | Path) -> str:
    """Fills in a tab's form, sends it, and gives the verdict."""
    began = time.monotonic()
    page.click(f"[aria-controls={tab}]")
    for name, value in fields.items():
        field = page.locator(f"#{tab} [name={name}]")
        field.set_input_files(value) if isinstance(value, Path) else field.fill(value)
    button, output = page.locator(f"#{tab} form button"), page.locator(f"#{tab} output")
    button.click()
    expect(button).to_be_enabled(timeout=PATIENCE_MS)
    verdict = output.inner_text()
    print(f"{tab}, {time.monotonic() - began:.0f} s: {verdict}", flush=True)
    assert output.get_attribute("class") == outcome, "\n".join(page.locator("tr:has(.failed)").all_inner_texts())
    return verdict


def profile(page: Page, backend: str, **fields: str | Path) -> str:
    """Profiles a model, all of which must run on `backend`."""
    verdict = submit(page, "profiler", "passed", **fields)
    categories = page.frame_locator("iframe").locator("table").first
    expect(categories).to_contain_text("matrix product")
    assert set(categories.locator("td:nth-child(2)").all_inner_texts()) == {backend}, categories.inner_text()
    return verdict


def with_webgpu(page: Page) -> Iterator[str]:
    """Yields the name of each tab once it has results."""
    expect(page.locator("#device")).to_contain_text("(WebGPU, software)")
    submit(page, "tests")
    places = page.locator("#tests td:last-child").all_inner_texts()
    assert sum(place.startswith("digest") for place in places) == 4, places
    assert len(places) > 50 and all(re.fullmatch(r"digest .*|(gpu [^,]*(, )?)+", place) for place in places), places
    yield "tests"

    profile(page, "gpu", folder=TINY_MODEL)
    yield "profiler"
    report = page.frame_locator("iframe")
    report.locator("table a").first.click()
    expect(report.locator("details[open]")).to_contain_text("@compute")

    submit(page, "benchmark")
    rates = page.locator("#benchmark tr:has(:checked) td:nth-child(3)").all_inner_texts()
    assert all(float(rate.split()[0]) > 0 for rate in rates), rates
    assert sorted(rate.split()[1] for rate in rates) == ["GB/s", "GB/s", "TFLOP/s"], rates
    yield "benchmark"


def without_webgpu(page: Page) -> None:
    expect(page.locator("#device")).to_contain_text("WebGPU is not available")
    submit(page, "tests", only="exact")
    profile(page, "cpu", id="tiny/sharded")
    assert submit(page, "profiler", "failed", id="tiny/missing") == "tiny/missing has no config.json."
    assert "the model" in submit(page, "profiler", "failed", id="tiny/sharded", tokens="65536")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("--screenshots", type=Path, help="a folder for a picture of each tab")
    parser.add_argument("--model", type=Path, help="only profile this checkpoint, on one token")
    options = parser.parse_args()

    handler = functools.partial(QuietHandler, directory=options.site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        with visit(playwright, address, WEBGPU) as page:
            if options.model:
                profile(page, "gpu", folder=options.model, tokens="1")
                return
            for tab in with_webgpu(page):
                if options.screenshots:
                    page.screenshot(path=options.screenshots / f"{tab}.png")
        with visit(playwright, address, ["--disable-gpu"]) as page:
            without_webgpu(page)


if __name__ == "__main__":
    main()
