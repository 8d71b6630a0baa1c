"""Drives the page in headless Chromium, on its software WebGPU adapter. Run `examples/web/build` first.

usage: test.py SITE [--screenshots FOLDER] [--model FOLDER] [--only TEXT]
"""

import argparse
import functools
import http.server
import json
import math
import re
import shutil
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, Playwright, Route, expect, sync_playwright

TINY_MODEL = Path(__file__).parents[2] / "tests/models/fixtures/qwen3_5_int4"
WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
# The cores may be shared with a build, so only a hang is to fail.
WEBGPU += ["--disable-gpu-watchdog"]
# The browser is to zero workgroup memory itself. Left to SwiftShader, that makes the tests three times as long.
WEBGPU += ["--disable-dawn-features=use_vulkan_zero_initialize_workgroup_memory_extension"]
# A run that reports no progress for so long has hung. The profile of a real model reports none until it ends.
PATIENCE_MS = 1_500_000
HUB = "https://huggingface.co"
CORS = {"Access-Control-Allow-Origin": "*"}
DESKTOP, PHONE = 1240, 390


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


def launch(playwright: Playwright, flags: list[str]) -> Browser:
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "there is no Chromium on PATH"
    return playwright.chromium.launch(executable_path=path, args=flags)


@contextmanager
def visit(browser: Browser, address: str) -> Iterator[Page]:
    with browser.new_page(viewport={"width": DESKTOP, "height": 1900}) as page:
        page.on("console", lambda message: print(f"console: {message.text}"))
        page.route(f"{HUB}/**", hub)
        page.goto(address)
        loaded(page)
        yield page


def loaded(page: Page) -> str:
    """Waits for the banner's verdict."""
    expect(page.locator("#device")).not_to_contain_text("Loading", timeout=PATIENCE_MS)
    return page.locator("#device").inner_text()


def hub(route: Route) -> None:
    """Stands in for the hub, with the tiny model as `tiny/sharded`, behind an index. `status/N` answers N."""
    index = {"weight_map": {"a": "part.safetensors", "b": "part.safetensors"}}
    files = {
        "config.json": (TINY_MODEL / "config.json").read_bytes(),
        "model.safetensors.index.json": json.dumps(index).encode(),
        "part.safetensors": (TINY_MODEL / "model.safetensors").read_bytes(),
    }
    body = files.get(route.request.url.removeprefix(f"{HUB}/tiny/sharded/resolve/main/"))
    asked = re.match(rf"{HUB}/status/(\d+)/", route.request.url)
    route.fulfill(status=int(asked[1]) if asked else 200 if body else 404, body=body or b"", headers=CORS)


def send(page: Page, tab: str, **fields: str | Path) -> None:
    """Fills in a tab's form, and sends it."""
    page.click(f"[aria-controls={tab}]")
    for name, value in fields.items():
        field = page.locator(f"#{tab} [name={name}]")
        field.set_input_files(value) if isinstance(value, Path) else field.fill(value)
    page.click(f"#{tab} fieldset button")


def verdict_of(page: Page, tab: str, outcome: str) -> str:
    """Waits for a run to end, for as long as it makes progress."""
    output = page.locator(f"#{tab} output")
    while True:
        # Read first, so that it is not the verdict if the run is found to go on.
        progress = output.text_content() or ""
        if page.locator(f"#{tab} fieldset button").is_enabled():
            break
        expect(output).not_to_have_text(progress, timeout=PATIENCE_MS)
    assert output.get_attribute("class") == outcome, "\n".join(
        page.locator("output, tr:has(.failed)").all_inner_texts()
    )
    return output.inner_text()


def submit(page: Page, tab: str, outcome: str = "passed", **fields: str | Path) -> str:
    """Runs a tab's job, and gives the verdict."""
    began = time.monotonic()
    send(page, tab, **fields)
    verdict = verdict_of(page, tab, outcome)
    print(f"{tab}, {time.monotonic() - began:.0f} s: {verdict}", flush=True)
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
    assert re.fullmatch(r"All \d+ tests passed\.", submit(page, "tests"))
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


def check_layout(page: Page, tab: str, screenshots: Path | None) -> None:
    """Holds a tab that has results to the window's width."""
    for width in [PHONE, 880, DESKTOP]:
        page.set_viewport_size({"width": width, "height": 1900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, (tab, width)
        if tab == "benchmark":
            longest = page.locator(".bar div").evaluate_all("bars => Math.max(...bars.map(bar => bar.offsetWidth))")
            assert longest > width / 4, (longest, width)
        if screenshots:
            page.screenshot(path=screenshots / f"{tab}-{width}.png")


def write_wide_model(folder: Path, layers: int) -> Path:
    """A Llama of zeros, in a sparse file. Its MLPs have int4 matrices of 2^28 weights, in groups of 128."""
    hidden, inner, vocabulary = 8192, 32768, 8
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "head_dim": 128,
        "tie_word_embeddings": True,
        "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    }
    tensors = {"model.embed_tokens.weight": ("F16", [vocabulary, hidden]), "model.norm.weight": ("F16", [hidden])}
    matrices = {f"self_attn.{name}_proj": (hidden, 128) for name in "qkv"} | {"self_attn.o_proj": (128, hidden)}
    matrices |= {"mlp.gate_proj": (hidden, inner), "mlp.up_proj": (hidden, inner), "mlp.down_proj": (inner, hidden)}
    for layer in (f"model.layers.{number}" for number in range(layers)):
        for norm in ["input_layernorm", "post_attention_layernorm"]:
            tensors[f"{layer}.{norm}.weight"] = ("F16", [hidden])
        for name, (inputs, outputs) in matrices.items():
            tensors[f"{layer}.{name}.qweight"] = ("I32", [inputs // 8, outputs])
            tensors[f"{layer}.{name}.qzeros"] = ("I32", [inputs // 128, outputs // 8])
            tensors[f"{layer}.{name}.scales"] = ("F16", [inputs // 128, outputs])
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * {"F16": 2, "I32": 4}[dtype]
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)
    return folder


def wide_layers_are_traced_and_their_sum_does_not_wrap(page: Page) -> None:
    # The sum is taken of the finished graph, so each layer has passed the limit on elements.
    with tempfile.TemporaryDirectory() as folder:
        verdict = submit(page, "profiler", "failed", folder=write_wide_model(Path(folder), layers=11))
    assert "The weights take 4.3 GiB, and the limit in a browser is 4 GiB" in verdict


def a_failed_download_is_named_and_can_be_tried_again(page: Page) -> None:
    faults: list[Callable[[Route], None]] = [lambda route: route.abort(), lambda route: route.fulfill(status=503)]
    for fault in faults:
        page.route("**/*.wasm", fault, times=1)
        page.reload()
        banner = loaded(page)
        assert "the download of gradloom_web_bg.wasm failed" in banner and "WebGPU" not in banner, banner
    page.click("#device button")
    assert loaded(page).startswith("Running on")


def runs_need_no_server(page: Page) -> None:
    page.context.set_offline(True)
    page.context.route("http://127.0.0.1:*/**", lambda route: route.abort())
    assert submit(page, "tests", only=page.locator("#tests td").first.inner_text()).endswith("passed.")


def a_run_stops_from_any_tab(page: Page) -> None:
    for tab, other in [("tests", "profiler"), ("benchmark", "benchmark")]:
        with page.expect_worker() as started:
            send(page, tab)
        page.click(f"[aria-controls={other}]")
        with started.value.expect_event("close"):
            page.click(f"#{other} .stop")
        assert verdict_of(page, tab, "stopped") == "Stopped."
    expect(page.locator(".stop:visible, fieldset:disabled")).to_have_count(0)


def a_silent_hub_can_be_stopped_and_is_given_up(page: Page) -> None:
    unanswered: list[Route] = []
    page.route(f"{HUB}/**", lambda route: unanswered.append(route))
    page.clock.install()
    send(page, "profiler", id="tiny/sharded")
    page.click("#profiler .stop")
    verdict_of(page, "profiler", "stopped")
    send(page, "profiler")
    page.clock.fast_forward(31_000)
    assert "nothing came for 30 s" in verdict_of(page, "profiler", "failed")
    for route in unanswered:
        route.abort()


def the_cpu_claims_no_shader_test(page: Page) -> None:
    assert "WebGPU is not available" in loaded(page)
    assert "on the CPU. No shader was tested" in submit(page, "tests", only="exact")


def the_hub_gives_a_model_or_a_cause(page: Page) -> None:
    assert submit(page, "profiler", "failed", id="tiny/missing") == "tiny/missing has no config.json."
    assert "the model" in submit(page, "profiler", "failed", id="tiny/sharded", tokens="65536")
    for status, cause in [(401, "misspelt"), (429, "too many requests"), (500, "a fault of its own")]:
        verdict = submit(page, "profiler", "failed", id=f"status/{status}")
        assert cause in verdict and ("misspelt" in verdict) == (status == 401)


def names_and_addresses_are_understood(page: Page) -> None:
    folders = {
        "gpt2": "gpt2/resolve/main",
        "a/b@refs/pr/1": "a/b/resolve/refs%2Fpr%2F1",
        f" {HUB}/a/b.5/?library=transformers#use ": "a/b.5/resolve/main",
        "hf.co/gpt2/tree/v2/part": "gpt2/resolve/v2/part",
        f"{HUB}/a/b/blob/refs%2Fpr%2F1/model.safetensors": "a/b/resolve/refs%2Fpr%2F1",
    }
    for text, folder in folders.items():
        with page.expect_request(f"{HUB}/**") as asked:
            submit(page, "profiler", "failed", id=text)
        assert asked.value.url == f"{HUB}/{folder}/config.json", asked.value.url
    for text in [f"{HUB}/datasets/a/b", "two words"]:
        assert "is not a model on the hub" in submit(page, "profiler", "failed", id=text)


def back_leaves_no_broken_report(page: Page) -> None:
    page.evaluate("history.pushState(null, '', '#later')")
    for tokens in ["1", "2"]:
        profile(page, "cpu", id="tiny/sharded", tokens=tokens)
    page.evaluate("history.back()")
    page.wait_for_function("location.hash === ''")
    expect(page.frame_locator("iframe").locator("h1")).to_contain_text("on 2 tokens")


def symbolic_links_are_explained(page: Page) -> None:
    page.click("[aria-controls=profiler]")
    # Playwright's own call waits for files, and none come.
    tools = page.context.new_cdp_session(page)
    field = tools.send("Runtime.evaluate", {"expression": "document.querySelector('[name=folder]')"})["result"]
    with tempfile.TemporaryDirectory() as folder:
        for file in TINY_MODEL.iterdir():
            (Path(folder) / file.name).symlink_to(file.resolve())
        tools.send("DOM.setFileInputFiles", {"objectId": field["objectId"], "files": [folder]})
        expect(page.locator("#profiler output")).to_contain_text("symbolic links", timeout=30_000)
        assert "symbolic links" in submit(page, "profiler", "failed")


# Loading takes longer than most of these, so each list shares a page. Its last test spoils that page.
WITH_WEBGPU = [
    a_failed_download_is_named_and_can_be_tried_again,
    wide_layers_are_traced_and_their_sum_does_not_wrap,
    a_run_stops_from_any_tab,
    runs_need_no_server,
]
WITHOUT_WEBGPU = [
    the_cpu_claims_no_shader_test,
    symbolic_links_are_explained,
    the_hub_gives_a_model_or_a_cause,
    names_and_addresses_are_understood,
    back_leaves_no_broken_report,
    a_silent_hub_can_be_stopped_and_is_given_up,
]


def run_each(browser: Browser, address: str, tests: Sequence[Callable[[Page], None]], only: str) -> None:
    with visit(browser, address) as page:
        for test in filter(lambda test: only in test.__name__, tests):
            began = time.monotonic()
            test(page)
            print(f"{test.__name__} passed in {time.monotonic() - began:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("--screenshots", type=Path, help="a folder for pictures of each tab")
    parser.add_argument("--model", type=Path, help="only profile this checkpoint, on one token")
    parser.add_argument("--only", default="", help="only the short tests whose names contain this")
    options = parser.parse_args()

    handler = functools.partial(QuietHandler, directory=options.site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        with launch(playwright, WEBGPU) as browser:
            if options.model:
                with visit(browser, address) as page:
                    profile(page, "gpu", folder=options.model, tokens="1")
                return
            run_each(browser, address, WITH_WEBGPU, options.only)
            if not options.only:
                with visit(browser, address) as page:
                    for tab in with_webgpu(page):
                        check_layout(page, tab, options.screenshots)
        with launch(playwright, ["--disable-gpu"]) as browser:
            run_each(browser, address, WITHOUT_WEBGPU, options.only)


if __name__ == "__main__":
    main()
