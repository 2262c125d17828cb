"""The page in Chromium, opened from a file and away from its folder. It has no script, so a page around it looks."""

import html
import json
import os
import re
import shutil
import subprocess
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

from fedtd_fast.report.labels import plain

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--allow-file-access-from-files"),
)
OBSERVER = """<!doctype html><meta charset="utf-8">
<iframe name="desktop" src="real.html" width="1280"></iframe>
<iframe name="phone" src="real.html" width="390"></iframe>
<iframe name="awkward" src="awkward.html" width="390"></iframe>
<iframe name="wide" src="wide.html" width="390"></iframe>
<pre></pre>
<script>
const look = view => {
  const page = view.document, all = selector => [...page.querySelectorAll(selector)];
  const edge = page.documentElement.clientWidth;
  all("details").forEach(part => { part.open = true; });
  const written = all("main *").filter(part => part.textContent.trim() && part.offsetWidth);
  const lettersOf = picture => {
    const svg = atob(picture.currentSrc.split(",")[1]), points = svg.match(/<svg[^>]* width="([\\d.]+)pt"/)[1];
    const sizes = [...svg.matchAll(/font(?:-size)?: ([\\d.]+)px/g)].map(match => match[1]);
    return Math.min(...sizes) * picture.getBoundingClientRect().width / points;
  };
  const splitWords = box => [...box.querySelectorAll("*"), box].flatMap(part => [...part.childNodes])
    .filter(node => node.nodeType == Node.TEXT_NODE && !box.matches(".long"))
    .flatMap(node => [...node.data.matchAll(/[A-Za-z]+/g)].filter(word => {
      const range = page.createRange();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      return range.getClientRects().length > 1;
    }).map(word => word[0]));
  return {
    cut: all("main *").filter(part => part.getBoundingClientRect().right > edge + 1).length,
    scrolled: all(".scroll, td").filter(part => part.scrollWidth > part.clientWidth + 1).length,
    letters: Math.min(...written.map(part => parseFloat(view.getComputedStyle(part).fontSize))),
    figureLetters: Math.min(...all("img").map(lettersOf)),
    title: page.title,
    pictures: all("img").map(picture => picture.naturalWidth),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    contents: all("nav a").filter(link => link.offsetWidth).length,
    alertEnds: Math.max(0, ...all(".failure").map(alert => alert.getBoundingClientRect().bottom)),
    split: all("td, th").flatMap(splitWords),
    targets: all("nav a").map(link => page.querySelector(link.hash) !== null),
    rows: all("#results td.text").map(box => box.textContent),
    loaders: all("script, link, iframe, object, #injected, [src]:not([src^='data:'])").length,
    fetched: view.performance.getEntriesByType("resource").length,
  };
};
onload = () => {
  const seen = ["desktop", "phone", "awkward", "wide"].map(name => [name, look(frames[name])]);
  document.querySelector("pre").textContent = JSON.stringify(Object.fromEntries(seen));
};
</script>
"""
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")


def browse(page, action, folder):
    # Chromium refuses to start as root with its sandbox.
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [CHROMIUM, *FLAGS, *as_root, f"--user-data-dir={folder / 'profile'}", *action, page.as_uri()]
    return subprocess.run(command, capture_output=True, check=True, timeout=180).stdout.decode()


@pytest.fixture(scope="module")
def seen(real, awkward, wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    for name, study in (("real", real), ("awkward", awkward), ("wide", wide)):
        shutil.copy(study / "report.html", folder / f"{name}.html")
    (folder / "observer.html").write_text(OBSERVER)
    dumped = browse(folder / "observer.html", ["--dump-dom"], folder)
    return json.loads(html.unescape(re.search("<pre>(.+?)</pre>", dumped)[1]))


def test_every_figure_is_drawn_and_every_heading_can_be_reached(seen, real):
    page = seen["desktop"]
    assert len(page["pictures"]) == len([*(real / "report").glob("*.svg")]) > 10
    assert min(page["pictures"]) > 200
    assert set(page["targets"]) == {True}


@pytest.mark.parametrize("name", ["desktop", "phone", "awkward", "wide"])
def test_the_page_fits_its_window_and_loads_nothing(seen, name):
    assert (seen[name]["overflow"], seen[name]["loaders"], seen[name]["fetched"]) == (0, 0, 0)
    assert (seen[name]["cut"], seen[name]["scrolled"], seen[name]["split"]) == (0, 0, [])


def test_a_phone_shows_the_contents_and_on_its_first_screen_what_failed(seen):
    assert seen["phone"]["contents"] == seen["desktop"]["contents"] > 10
    assert 0 < seen["awkward"]["alertEnds"] < 600


@pytest.mark.parametrize("name", ["phone", "wide"])
def test_no_letter_is_too_small_on_a_phone(seen, name):
    assert seen[name]["letters"] >= 11 and seen[name]["figureLetters"] >= 10


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="pdftotext is not on PATH")
@pytest.mark.parametrize("study", ["real", "wide"])
def test_the_print_is_whole_and_legible_on_a4(study, request, tmp_path):
    page, pdf = request.getfixturevalue(study) / "report.html", tmp_path / "print.pdf"
    browse(page, ["--no-pdf-header-footer", f"--print-to-pdf={pdf}"], tmp_path)
    boxes = subprocess.run(["pdftotext", "-bbox", pdf, "-"], capture_output=True, check=True).stdout
    sheets = ElementTree.fromstring(boxes).findall(".//{*}page")
    assert {(round(float(at.get("width"))), round(float(at.get("height")))) for at in sheets} == {(595, 842)}
    words = [word for sheet in sheets for word in sheet]
    left, top, right, bottom = np.array(
        [[*map(float, map(at.get, ("xMin", "yMin", "xMax", "yMax")))] for at in words]
    ).T
    assert left.min() >= 38 and right.max() <= 595 - 38 and top.min() >= 36 and bottom.max() <= 842 - 36
    # In points. Chromium shrinks the whole page if anything on it is too wide, and that would show here.
    upright = [word.text.isdigit() or "." in word.text for word in words] & (right - left > bottom - top)
    assert (bottom - top)[upright].min() >= 8
    shown = Counter(re.findall(r"<td [^>]*>(?:<b>)?([+−]?\d+\.\d)[ <]", page.read_text(encoding="utf-8")))
    assert shown and not shown - Counter(word.text for word in words)


def test_names_stay_text(seen, awkward_names):
    assert seen["awkward"]["title"] == awkward_names[0]
    assert seen["awkward"]["rows"] == [*map(plain, awkward_names)]
    assert all(seen["awkward"]["pictures"])
