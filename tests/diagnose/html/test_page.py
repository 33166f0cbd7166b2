"""The HTML page: its order and its escaping from the text, and its layout in headless Chromium."""

import html
import json
import math
import random
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from gradmend.diagnose.flow import Position
from gradmend.diagnose.html import render
from gradmend.diagnose.html.lanes import in_flow_order, lay_out
from gradmend.diagnose.report import Box, Finding, Report

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
CUT = "block8_out"
MEASURE = """
const frame = document.querySelector("iframe");
frame.onload = () => {
  const page = frame.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  const shown = () => all("div.row:not(.titles)").filter((row) => row.checkVisibility());
  const fill = (query) => getComputedStyle(page.querySelector(query)).fill;
  const facts = {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    height: page.body.scrollHeight,
    shown: shown().map((row) => row.querySelector(".text").textContent),
    clipped: shown().map((row) => row.querySelector(".text")).filter((t) => t.scrollWidth > t.clientWidth).length,
    colours: [fill(".row.healthy circle"), fill(".row.starved circle"), fill(".row.plain circle")],
    marked: all("mark").map((mark) => mark.textContent),
    crossed: all(".cross").map((cross) => cross.closest(".row").querySelector(".text").textContent),
  };
  all("details").forEach((fold) => (fold.open = true));
  facts.unfolded = shown().length;
  document.querySelector("output").textContent = JSON.stringify(facts);
};
"""


def residual_network():
    """Sixteen bottleneck blocks with a cut after the ninth. Boxes with variables come first, as when recorded."""
    boxes, state = [], "starved"

    def add(name, *inputs, weights=False):
        norms = [(step, 0.0 if state == "starved" else 1 / step) for step in range(1, 200)] if weights else []
        boxes.append(Box(name, state if weights else "plain", [f"{name}/kernel"] * weights, list(inputs), norms))
        return name

    last = add("stem", weights=True)
    for block in range(16):
        skip = last
        for layer in range(3):
            last = add(f"block{block}_{layer}_conv", last, weights=True)
            last = add(f"block{block}_{layer}_relu", add(f"block{block}_{layer}_bn", last, weights=True))
        last = add(f"block{block}_out", add(f"block{block}_add", skip, last))
        state = "healthy" if last == CUT else state
    add("loss", add("head", last, weights=True))
    starved = [name for box in boxes if box.state == "starved" for name in box.variables]
    line = "    größe = round(values) / 16"
    start = len(line[: line.index("round")].encode())
    position = Position("train.py", 8, "quantise", start, 8, start + len("round(values)"))
    finding = Finding("discrete-op", (position,), "round stops it", "advice", variables=starved, layer=CUT)
    finding.excerpt = [(7, "def quantise(values):"), (8, line)]
    return Report([finding], steps=199, sources=98, boxes=sorted(boxes, key=lambda box: not box.variables))


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_its_links_lead_somewhere():
    page = render(residual_network())
    parsed = Parsed(page)
    assert parsed.tags.isdisjoint({"script", "link", "img", "iframe"})
    assert not re.search(r"url\(|@import|https?:", page)
    targets = {f"#{value}" for name, value in parsed.attributes if name == "id"}
    links = {value for name, value in parsed.attributes if name == "href"}
    assert len(links) > 170
    assert links <= targets


def test_the_users_text_stays_text():
    words = '</pre><script>x="1"</script>\x1b\u202e\udc80'
    finding = Finding(words, (Position(words, 1, words),) * 2, words, words, "likely", [words], words, words, [words])
    finding.layer, finding.excerpt = words, [(1, words)]
    page = render(Report([finding], [finding], script=words, boxes=[Box(words, "starved", [words], [words])]))
    parsed = Parsed(page.encode().decode())
    assert "script" not in parsed.tags
    assert r'</pre><script>x="1"</script>\x1b\u202e\udc80' in parsed.text


def test_norms_that_are_not_numbers_are_drawn_as_faults():
    box = Box("dense", "healthy", ["dense/kernel"], [], [(1, 1e-300), (2, 0.0), (3, math.inf), (4, math.nan)])
    parsed = Parsed(render(Report(steps=4, boxes=[box])))
    assert {("class", "line"), ("class", "zeros"), ("class", "faults")} <= set(parsed.attributes)
    assert not any(re.search("nan|inf", value) for name, value in parsed.attributes if name in ("d", "style"))
    assert "NaN" in parsed.text


@pytest.mark.parametrize("losses", [[3.0, 1.0, 0.0], [1.0, -2.0, -5.0], [1.0, math.inf, math.nan]])
def test_the_loss_and_each_layer_s_updates_are_drawn(losses):
    box = Box("dense", "healthy", ["dense/kernel"], [], [(1, 1.0), (3, 0.5)], [(2, 1e-3), (3, 2e-3)])
    page = render(Report(steps=3, sources=1, boxes=[box], losses=list(enumerate(losses, 1))))
    assert page.count('class="history"') == 3
    assert "from 0.001 to 0.002" in page and f"{losses[0]:.4g} at step 1" in page
    assert not re.search(r' d="[^"]*(nan|inf)', page)


@pytest.mark.parametrize(
    ("report", "headline"),
    [
        (Report(), "No gradient was taken"),
        (Report(steps=3, sources=2), "No lost gradient"),
        (Report(steps=3, sources=2, gaps=["no hook"]), "No all-clear: not everything could be checked"),
    ],
)
def test_headline(report, headline):
    assert f"<h1>{headline}</h1>" in render(report)


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_is_ordered_with_its_edges_downwards_unless_they_close_a_cycle(seed):
    generator = random.Random(seed)
    has_cycles, size = seed % 2, generator.randint(1, 40)
    pools = [range(size if has_cycles else index) for index in range(size)]
    boxes = [
        Box(
            str(index), inputs=[str(other) for other in generator.sample(pool, min(len(pool), generator.randint(0, 3)))]
        )
        for index, pool in enumerate(pools)
    ]
    generator.shuffle(boxes)
    rows = lay_out(in_flow_order(boxes))
    assert sorted(row.box.name for row in rows) == sorted(box.name for box in boxes)
    assert has_cycles or not any(row.loops for row in rows)


def test_a_residual_network_needs_two_lanes():
    rows = lay_out(in_flow_order(residual_network().boxes))
    assert (rows[0].box.name, rows[-1].box.name) == ("stem", "loss")
    assert {row.lane for row in rows} == {0, 1}


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
@pytest.mark.parametrize("width", [1100, 400])
def test_a_network_of_resnet_50s_size_is_readable_in_a_browser(tmp_path, width):
    report = residual_network()
    frame = f'<iframe width="{width}" height="800" srcdoc="{html.escape(render(report))}"></iframe>'
    harness = tmp_path / "harness.html"
    harness.write_text(f'<meta charset="utf-8"><output></output>{frame}<script>{MEASURE}</script>', encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    command = [BROWSER, *flags, "--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    dump = subprocess.run([*command, harness.as_uri()], capture_output=True, encoding="utf-8", timeout=300).stdout
    facts = json.loads(html.unescape(re.search("<output>(.*?)</output>", dump)[1]))
    assert facts["overflow"] == facts["clipped"] == 0
    assert facts["height"] < 1600
    assert {"stem", "block8_add", CUT, "block9_0_conv", "loss"} <= set(facts["shown"])
    assert len(facts["shown"]) < 30 < facts["unfolded"] == len(report.boxes)
    assert len(set(facts["colours"])) == 3
    assert (facts["marked"], facts["crossed"]) == (["round(values)"], [CUT])
