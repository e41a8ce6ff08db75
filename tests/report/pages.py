"""Reading a report as its reader would."""

import base64
import html
import re


class Page:
    def __init__(self, path):
        self.source = path.read_text(encoding="utf-8")
        body = re.sub(r"<(style|script)>.*?</\1>", "", self.source, flags=re.S)
        self.text = " ".join(html.unescape(re.sub(r"</?code>|(<[^>]+>)", lambda tag: " " * bool(tag[1]), body)).split())
        self.titles = [html.unescape(title) for title in re.findall(r"<h2>(.*?)</h2>", self.source)]
        self.figures = [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)"', self.source)]

    @property
    def runs(self):
        """The table of runs, as a list of mappings from heading to text."""
        table = re.search(r'<table id="runs">(.*?)</table>', self.source, re.S)[1]
        header, *rows = (
            [html.unescape(re.sub("<[^>]+>", "", cell)) for cell in re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row)]
            for row in re.findall(r"<tr>(.*?)</tr>", table, re.S)
        )
        return [dict(zip(header, row, strict=True)) for row in rows]
