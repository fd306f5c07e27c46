"""The reports of a run. JUnit XML is pytest's own."""

import json

from xlapy.files import write_atomically
from xlapy_conformance.reports.page import render_page
from xlapy_conformance.reports.summary import Summary


def write_reports(summary: Summary) -> None:
    if path := summary.settings.json:
        write_atomically(path, json.dumps(summary.to_json(), indent=1) + "\n")
    if path := summary.settings.html:
        write_atomically(path, render_page(summary))
