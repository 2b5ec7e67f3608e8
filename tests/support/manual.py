"""Reads the code blocks of the README and the docs, so that tests run what users read."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)

# A shell block is exempt from running if a line of it needs root, a container engine or a cluster,
# or starts the tests themselves or a benchmark. Any other can be fenced as ```sh not-run.
_CANNOT_RUN = re.compile(r"(?m)^(sudo|docker|helm|kubectl|make|pip|pytest|python benchmarks/)\b")
_LOOKS_LIKE_CODE = re.compile(r"(?m)^(datasite|researcher|python|import) |\w\.\w+\(")
_HEADING_OR_BLOCK = re.compile(r"(?ms)^## ([^\n]*)|^ *```(\w*) ?([^\n]*)\n(.*?)^ *```")


@dataclass(frozen=True)
class Block:
    page: str
    heading: str
    language: str
    text: str
    exempt: bool

    @property
    def is_code(self):
        if self.language == "text":
            return bool(_LOOKS_LIKE_CODE.search(self.text))
        return self.language not in ("json", "mermaid", "toml")


def parse_blocks(page):
    blocks, heading = [], ""
    for title, language, fence_option, text in _HEADING_OR_BLOCK.findall((ROOT / page).read_text()):
        if title:
            heading = title
        else:
            exempt = language == "sh" and (
                fence_option == "not-run" or bool(_CANNOT_RUN.search(text))
            )
            blocks.append(Block(page, heading, language, text, exempt))
    return blocks


def get_block_texts(page, language, heading=""):
    """Return the page's blocks in this language: all of them, or those under one heading."""
    return [
        block.text
        for block in parse_blocks(page)
        if block.language == language and heading in ("", block.heading)
    ]
