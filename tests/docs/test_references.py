"""Every link, path, test, command, option and setting that the documentation names exists."""

import dataclasses
import functools
import re

import pytest

from datasite.core.settings import Settings
from support.cluster import run_in_process
from support.manual import PAGES, ROOT, get_block_texts

TEXTS = {page: (ROOT / page).read_text() for page in PAGES}
# After the program's name, these words show that the text is not a command.
OTHER_USES = "researcher |import |secure sum"
COMMAND = re.compile(rf"(?<![\w/.-])(?:datasite|researcher) (?!{OTHER_USES})[a-z][^\n|<>;&#()`]*")


def test_every_link_leads_to_a_page_and_a_heading():
    for page, text in TEXTS.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (ROOT / page).parent / file if file else ROOT / page
            assert target.exists(), f"{page}: {file}"
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{page}: {file}#{anchor}"


def test_every_test_that_a_page_names_exists():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    named = re.findall(r"`(test_\w{12,})`", "".join(TEXTS.values()))
    assert named and [name for name in named if f"def {name}(" not in tests] == []


def test_every_repository_path_that_a_page_names_exists():
    top_level = "benchmarks|crypto|datasite|deploy|docs|examples|proto|researcher|tests"
    # The how-to guide names the files of a plan that its reader will create.
    texts = [text for page, text in TEXTS.items() if page != "docs/add-a-plan.md"]
    paths = re.findall(rf"`((?:{top_level})/[\w./@-]*)`", "".join(texts))
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


@functools.cache
def get_help_text(*command):
    return run_in_process(*command, "--help").stdout


def find_unknown_words(line):
    """Return a line's subcommand or options that the real command does not have."""
    program, *words = line.split()
    command = [program]
    while words and words[0].islower() and "\nCommands:" in get_help_text(*command):
        if f"\n  {words[0]} " not in get_help_text(*command):
            return words[:1]
        command.append(words.pop(0))
    known = re.findall(r"--[\w-]+", get_help_text(*command))
    return [option for option in re.findall(r" (--[\w-]+)", line) if option not in known]


def test_every_command_and_option_that_the_manual_shows_exists():
    assert find_unknown_words("datasite data add heart heart.csv --yes --persons id") == [
        "--persons"
    ]
    assert find_unknown_words("datasite data import heart") == ["import"]
    code = []
    for page, text in TEXTS.items():
        prose = re.sub(r"(?s)```.*?```", "", text)
        code += [
            *get_block_texts(page, "sh"),
            *(" ".join(span.split()) for span in prose.split("`")[1::2]),
        ]
    shown = "\n".join(code).replace("\\\n", "").replace("datasite-start ", "datasite init ")
    lines = COMMAND.findall(shown)
    assert any("/tmp/zurich.zip --home" in line for line in lines)  # from an exempt block
    assert {line: words for line in lines if (words := find_unknown_words(line))} == {}


@pytest.mark.parametrize("setting", dataclasses.fields(Settings), ids=lambda field: field.name)
def test_the_owners_guide_gives_each_setting_with_its_default(setting):
    [shown] = re.findall(rf"(?m)^\| `{setting.name}` \| ([^|]*) \|", TEXTS["docs/owners.md"])
    if isinstance(setting.default, str):
        assert setting.default in shown
    else:
        assert float(shown) == setting.default
