"""The page in Chromium, opened from a file and away from its folder. It has no script, so a page around it looks."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from fedtd_fast.report.labels import plain

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--allow-file-access-from-files"),
)
OBSERVER = """<!doctype html><meta charset="utf-8">
<iframe name="desktop" src="real.html" width="1280"></iframe>
<iframe name="phone" src="real.html" width="400"></iframe>
<iframe name="awkward" src="awkward.html" width="400"></iframe>
<pre></pre>
<script>
const look = view => {
  const page = view.document, all = selector => [...page.querySelectorAll(selector)];
  return {
    title: page.title,
    pictures: all("img").map(picture => picture.naturalWidth),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    targets: all("nav a").map(link => page.querySelector(link.hash) !== null),
    rows: all("#results td.text").map(box => box.textContent),
    loaders: all("script, link, iframe, object, #injected, [src]:not([src^='data:'])").length,
    fetched: view.performance.getEntriesByType("resource").length,
  };
};
onload = () => {
  const seen = ["desktop", "phone", "awkward"].map(name => [name, look(frames[name])]);
  document.querySelector("pre").textContent = JSON.stringify(Object.fromEntries(seen));
};
</script>
"""
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def seen(real, awkward, tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    for name, study in (("real", real), ("awkward", awkward)):
        shutil.copy(study / "report.html", folder / f"{name}.html")
    (folder / "observer.html").write_text(OBSERVER)
    # Chromium refuses to start as root with its sandbox.
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    ran = subprocess.run([*command, (folder / "observer.html").as_uri()], capture_output=True, check=True, timeout=180)
    return json.loads(html.unescape(re.search("<pre>(.+?)</pre>", ran.stdout.decode())[1]))


def test_every_figure_is_drawn_and_every_heading_can_be_reached(seen, real):
    page = seen["desktop"]
    assert len(page["pictures"]) == len([*(real / "report").glob("*.svg")]) > 10
    assert min(page["pictures"]) > 200
    assert set(page["targets"]) == {True}


@pytest.mark.parametrize("name", ["desktop", "phone", "awkward"])
def test_the_page_fits_its_window_and_loads_nothing(seen, name):
    assert (seen[name]["overflow"], seen[name]["loaders"], seen[name]["fetched"]) == (0, 0, 0)


def test_names_stay_text(seen, awkward_names):
    assert seen["awkward"]["title"] == awkward_names[0]
    assert seen["awkward"]["rows"] == [*map(plain, awkward_names)]
    assert all(seen["awkward"]["pictures"])
