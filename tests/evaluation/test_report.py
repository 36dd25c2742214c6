import shutil

import pytest

from ptq.reports.html import Axis
from ptq.validation.validate import validate
from tests.builder import Net
from tests.evaluation.pairs import quantize, written

HOSTILE = (
    "</title></td><script>hacked=1</script><img src=//example.invalid/x onerror=hacked=1>\"'{{7*7}}"
)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    api = pytest.importorskip("playwright.sync_api")
    folder, net = tmp_path_factory.mktemp("report"), Net(count=8)
    x = net.input(1, 16)
    for _ in range(11):
        x = net.dense(x, 16, name=HOSTILE)
    model = net.bytes(**{HOSTILE: net.softmax(x)})
    rule = {"select": {"index": 4}, "weights": {"dtype": "int4"}}
    validate(
        *written(folder, model, quantize(model, net.data, rule), net.data), report=folder / "r.html"
    )
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page()
        page.events = []
        page.on("request", lambda request: page.events.append(request.url.partition(":")[0]))
        page.on("console", lambda message: page.events.append(message.text))
        page.on("pageerror", lambda error: page.events.append(str(error)))
        page.goto((folder / "r.html").as_uri())
        yield page


def column(page, number):
    return page.locator(f"#operators tbody td:nth-child({number})").all_inner_texts()


@pytest.mark.slow
def test_the_page_loads_nothing_else_and_has_no_errors(page):
    assert page.events == ["file"]


def test_names_stay_text(page):
    assert column(page, 3).count(HOSTILE) == 11
    assert page.locator("#outputs td.name").get_attribute("title") == HOSTILE
    assert page.evaluate("[typeof hacked, document.scripts.length, document.images.length]") == [
        "undefined",
        1,
        0,
    ]


def test_the_worst_layer_has_the_tallest_bar(page):
    heights = [bar.bounding_box()["height"] for bar in page.locator("#error rect").all()]
    assert (len(heights), heights.index(max(heights))) == (12, 4)
    assert "index: [4" in page.locator("#advice pre").inner_text()
    assert page.locator("#size rect").count() == 22
    assert page.locator("#ranges figure").count() == page.locator("#ranges .range").count() == 9


def test_the_table_sorts_numbers_as_numbers(page):
    heading = page.locator("#operators th")
    heading.nth(0).click()
    assert column(page, 1) == [str(i) for i in range(12)]
    heading.nth(0).click()
    assert column(page, 1) == [str(i) for i in range(11, -1, -1)]
    for is_descending in (False, True):
        heading.nth(4).click()
        *figures, missing = column(page, 5)
        assert (figures, missing) == (sorted(figures, key=float, reverse=is_descending), "-")


def test_an_axis_has_round_ticks_and_clamps():
    axis = Axis(-3, 47, 100, 0)
    assert axis.ticks() == [0, 10, 20, 30, 40]
    assert [axis(22), axis(1000)] == [50, 0]
