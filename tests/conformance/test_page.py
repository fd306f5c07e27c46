"""The HTML report, in Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from xlapy_conformance.outcomes import Finding, Result
from xlapy_conformance.reports import write_reports
from xlapy_conformance.reports.summary import Summary
from xlapy_conformance.settings import Settings

pytestmark = pytest.mark.integration

MARKUP = "</pre><script>document.title = 'ran'</script> & <b>"


@pytest.fixture
def browser():
    driver, binary = shutil.which("chromedriver"), shutil.which("chromium")
    if not (driver and binary):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("this test needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    # The sandbox cannot start in a container, and nothing here needs the network.
    for flag in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_a_failing_cell_opens_its_case(browser, tmp_path):
    program = "%0 = stablehlo.add %a, %b : tensor<1xf32>\n// xlapy-conformance: {}"
    finding = Finding("wrong", "spec", ["add"], "f32", MARKUP, "xlapy conform x", "a.mlir", program)
    results = (
        Result("op", "add-f32", "wrong", "add", "f32", 1, 1, "", (finding,)),
        Result("op", "add-i32", "native", "add", "i32", 1, 1),
        Result("op", "fft-c64", "fallback", "fft", "complex<f32>", 1, 0, f'"{MARKUP}'),
    )
    deviation = {"kind": "accuracy", "ulps": 9, "ops": ["tanh"], "elements": None, "reason": MARKUP}
    settings = Settings(backend=MARKUP, html=tmp_path / "report.html")
    write_reports(Summary(settings, {"device": MARKUP, "deviations": [deviation]}, results, (), 1))

    browser.get(settings.html.as_uri())

    def texts(selector):
        return [each.text for each in browser.find_elements(By.CSS_SELECTOR, selector)]

    assert browser.title == f"xlapy conformance of {MARKUP}"
    assert texts("#verdict") == ["FAILED: 1 new finding(s)"]
    assert texts("#matrix thead th") == ["i32", "f32", "complex<f32>"]
    assert texts("#matrix tbody td") == ["N", "W", "", "", "", "F"]
    assert f"accuracy of 9 ULP (ops: tanh; types: all): {MARKUP}" in texts("li")
    assert not browser.find_elements(By.CSS_SELECTOR, "script, b")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    case = browser.find_element(By.CLASS_NAME, "case")
    assert not case.is_displayed()
    browser.find_element(By.CSS_SELECTOR, "#matrix td.wrong a").click()
    assert texts(".case pre") == [MARKUP, "xlapy conform x", program.splitlines()[0]]
    case.find_element(By.LINK_TEXT, "Close").click()
    assert not case.is_displayed()
