"""Reads a report.html as a tree, and checks what every such page must hold to."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

HOSTILE = "</td><script>alert('x')</script><img src=x onerror=\"y\">&amp;"
TAGS = (
    "html meta style title body header h1 h2 h3 p section div span b table thead tbody tr th td "
    "details summary meter figure figcaption svg g path polyline circle text a"
)


class _Reader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.open = []

    def handle_starttag(self, tag, attrs):
        assert tag in TAGS.split()
        for name, value in attrs:
            assert name != "src" and not name.startswith("on")
            assert name != "href" or value.startswith("cases/")
            if name in ("d", "points", "x", "y", "cx", "cy", "value"):
                assert "nan" not in value and "inf" not in value
        self.tree.start(tag, dict(attrs))
        self.open.append(tag)
        if tag == "meta":
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        self.tree.end(tag)

    def handle_data(self, data):
        if self.open:
            self.tree.data(data)


def text(node):
    return "".join(node.itertext())


def rows(node):
    return [[text(cell) for cell in row] for row in node.iterfind(".//tbody/tr")]


class Page:
    def __init__(self, folder):
        reader = _Reader()
        reader.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.body = reader.tree.close().find("body")
        self.verdict = text(self.body[0].find("h1"))
        self.sections = {text(each[0]): each for each in self.body.iter("section")}
