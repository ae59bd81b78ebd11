"""The sections and code blocks of a page under docs/."""

import re

from world import ROOT


def sections(page):
    """The text under each heading."""
    _, *parts = re.split(r"^##+ (.+)\n", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def code(page, heading):
    """The one code block under the heading."""
    (block,) = re.findall(r"^```\w+\n(.*?)^```", sections(page)[heading], flags=re.MULTILINE | re.DOTALL)
    return block
