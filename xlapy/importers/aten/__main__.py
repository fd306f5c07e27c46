"""Prints the page of the manual that lists the ATen ops."""

from xlapy.importers.aten.support import support_page

print(support_page())
