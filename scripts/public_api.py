"""Lists the public API from rustdoc's pages, and compares it with snapshots/api.txt.

usage: cargo doc --no-deps --features wgpu-31 && scripts/python scripts/public_api.py [--update]
"""

import difflib
import html
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
SNAPSHOT = ROOT / "snapshots/api.txt"
PAGES = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "doc/gradloom"
# Their methods are the `half` crate's promise, and vary with the features that other crates ask of it.
REEXPORTED = {"struct.bf16.html", "struct.f16.html"}


def text(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>|<a href=\"#\" class=\"tooltip\".*?</a>", "", markup)
    words = " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup.replace("<div", " <div"))).split())
    return words.replace("( ", "(").replace(", )", ")")


def item(link: str) -> Iterator[str]:
    page = (PAGES / link).read_text().partition('id="blanket-implementations"')[0]
    own, _, automatic = page.partition('id="synthetic-implementations"')
    yield f"\n# {re.sub(r'[a-z]+[.](?=.*[.])|[.]html', '', link).replace('/', '::')}"
    if link in REEXPORTED:
        return
    yield from map(text, re.findall(r'<pre class="rust item-decl">(.*?)</pre>', own, re.S))
    # A trait fixes its methods' signatures, so only its associated types are listed.
    inherent, _, traits = own.partition('id="trait-implementations"')
    for level, header in re.findall(r'<h([34]) class="code-header">(.*?)</h', inherent, re.S):
        if level == "4" or text(header).startswith("impl"):
            yield ("    " if level == "4" else "") + text(header)
    for level, header in re.findall(r'<h([34]) class="code-header">(.*?)</h', traits, re.S):
        if level == "3" or text(header).startswith("type "):
            yield ("    " if level == "4" else "") + text(header)
    headers = map(text, re.findall(r'<h3 class="code-header">(.*?)</h', automatic, re.S))
    yield from (header for header in headers if re.search(r"\b(Send|Sync) for", header))


def main() -> None:
    links = re.findall(r'<li><a href="([^"#]+[.]html)">', (PAGES / "all.html").read_text())
    listing = "\n".join(line for link in sorted(links) for line in item(link)).lstrip() + "\n"
    if "--update" in sys.argv:
        SNAPSHOT.write_text(listing)
    changes = list(difflib.unified_diff(SNAPSHOT.read_text().splitlines(), listing.splitlines(), lineterm=""))
    if changes:
        sys.exit("\n".join([*changes, "The public API has changed. If that breaks no program, pass --update."]))


if __name__ == "__main__":
    main()
