"""Helpers that parse a report into an element tree, and assert that its tags are correctly nested."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

from engine.report.run import report

_VOID_TAGS = ("meta", "img")


class _TreeParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in _VOID_TAGS:
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag

    def handle_data(self, data):
        self.tree.data(data)


def render_and_parse_page(workspace_fixture, **options):
    output_path = workspace_fixture.directory / "report.html"
    report(workspace_fixture.ws, output_path, device="cpu", **options)
    parser = _TreeParser()
    parser.feed(output_path.read_text(encoding="utf-8"))
    return parser.tree.close()


def find_section(page, name):
    return page.find(f".//*[@id='{name}']")


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def get_table_rows(element):
    return [[get_text(cell) for cell in row] for row in element.iter("tr")]
