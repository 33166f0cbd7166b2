"""A report that shows itself at a prompt and in a notebook."""

from html import escape

from gradmend.diagnose.report import Report
from gradmend.diagnose.text import plain


class DisplayedReport(Report):
    def __repr__(self) -> str:
        return plain(self)

    def _repr_html_(self) -> str:
        from gradmend.diagnose.html import render

        # A frame keeps the page's styles and the notebook's apart.
        return f'<iframe sandbox srcdoc="{escape(render(self))}" style="width:100%;height:36em;border:0"></iframe>'
