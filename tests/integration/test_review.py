"""The review of a request: its fields, its rendering and the owner's decisions."""

import io
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from datasite import Contribution
from datasite.cli import review_screen
from datasite.core.text import escape_lines
from datasite.policy import admission
from datasite.request.document import Request
from datasite.request.status import Status
from datasite.services.review.builder import DatasetSize, build_review
from datasite.services.review.changes import FieldChange
from datasite.services.review.summary import Constant, NumberRange
from datasite.store.home import Home
from datasite_proto.v1.data_pb2 import Field
from datasite_proto.v1.request_pb2 import Node, Range, Scalar
from researcher import Regression, StudyError, Training
from support.cluster import make_constant_table
from support.owner import (
    SOURCE,
    collapse_whitespace,
    get_raw_status,
    make_branch,
    make_request,
    make_step,
    run_owner_command,
    run_owner_json,
    submit_raw,
)

CONTROL_TEXT = "\x1b[2K\x1b[1A [conceal]x[/conceal] :smile: \u202e \u3164 \x9b8m \x0c"
ESCAPED = r"\x1b[2K\x1b[1A [conceal]x[/conceal] :smile: \u202e \u3164 \x9b8m \x0c"
COLOR_CODES = re.compile("\x1b\\[[0-9;]*m")


@pytest.fixture
def home(federation):
    return federation.homes["a"]


@pytest.fixture
def dataset(federation):
    return federation.add({"a": make_constant_table(40, age=50, sex=1, weight=70)})


@pytest.fixture
def isolated_site(federation, dataset, tmp_path):
    """A separate site, so that only this test's requests are pending."""
    home = tmp_path / "home"
    run_owner_command(home, "init", "a")
    run_owner_command(
        home,
        "peers",
        "add",
        *(run_owner_command(federation.homes[n], "card").split()[0] for n in "bc"),
    )
    make_constant_table(40, age=50, sex=1, weight=70).to_csv(tmp_path / "ward.csv", index=False)
    run_owner_command(home, "data", "add", dataset, tmp_path / "ward.csv", "--yes")

    def receive(sites="abc", **changes):
        request = make_request(federation, dataset, sites, **changes)
        with Home(home) as site:
            request.roster[0].identity = site.card.identity
            return admission.admit_request(site, "researcher", Request(request.SerializeToString()))

    return home, receive


def load_review(home, request_id):
    with Home(home) as site:
        return build_review(site, request_id)


def get_statuses(home):
    return [request["status"] for request in run_owner_json(home, "requests", "list")]


@pytest.mark.parametrize("stdin", ["", "y\n"])
def test_approving_with_no_terminal_needs_yes(isolated_site, stdin):
    home, receive = isolated_site
    record = receive()
    assert "pass --yes" in run_owner_command(
        home, "requests", "approve", record.id, ok=False, stdin=stdin
    )
    assert get_statuses(home) == ["pending"]
    run_owner_command(home, "requests", "approve", record.id, "--yes")
    assert get_statuses(home) == ["approved"]


@pytest.mark.parametrize(
    "changes",
    [
        {"steps": [make_step(shape=(40, 3))]},
        {"steps": [make_step(rounds=200)]},
        {"source": SOURCE.replace("len(data)", "data['age'].iloc[0]")},
        {"min_sites": 3},
    ],
    ids=["rows in one round", "rows over all rounds", "one row", "min_sites"],
)
def test_review_with_yes_skips_a_request_that_has_a_warning(isolated_site, changes):
    home, receive = isolated_site
    flagged, _ = receive(**changes), receive()
    assert f"{flagged.short_id} stays pending" in run_owner_command(home, "review", "--yes")
    assert get_statuses(home) == ["pending", "approved"]


def run_in_terminal(home, *arguments, stdin):
    controller_fd, terminal_fd = pty.openpty()
    termios.tcsetwinsize(terminal_fd, (24, 80))
    command = [Path(sys.executable).with_name("datasite"), *arguments, "--home", home]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"}
    with subprocess.Popen(
        command, stdin=terminal_fd, stdout=terminal_fd, stderr=terminal_fd, env=environment
    ):
        os.close(terminal_fd)
        os.write(controller_fd, stdin.encode())
        output = b""
        with open(controller_fd, "rb", buffering=0) as stream:
            try:
                while chunk := stream.read(4096):
                    output += chunk
            except OSError:  # Linux raises this when the other end closes
                pass
    return output.decode().replace("\r\n", "\n")


def test_review_shows_every_section(federation, home, dataset):
    arguments = make_branch(
        cutoff=Node(constant=Scalar(text="over 65")), lr=Node(range=Range(low=0, high=0.5))
    )
    request = make_request(
        federation,
        dataset,
        purpose="Count the rows,\n    for the audit",
        columns=[Field(name="age", dtype="int64")],
        steps=[make_step(75, (2, 3), arguments=arguments, per_site=["n"])],
    )
    output = collapse_whitespace(
        run_owner_command(home, "requests", "show", submit_raw(federation, request).id[:8])
    )
    for expected in (
        "Who researcher, on 20",
        "Why Count the rows, for the audit",
        f"Data {dataset}, version 1: 40 rows",
        "Columns 1 of 3: age",
        "Partners b and c, all pinned by you. Approving fixes these partners",
        "cutoff = 'over 65' lr = any number from 0 to 0.5",
        "a weight and 6 numbers. Added up: n: 2 x 3 int64",
        "Per site Your site's OWN counts also leave",
        "75 rounds, and up to 3 retries",
        "Until 20",
        "3 def tally(data):",
        "the difference between two rounds can be a small count",
    ):
        assert expected in output


def test_the_owner_can_skip_deny_approve_and_quit(isolated_site):
    home, receive = isolated_site
    for _ in range(4):
        receive()
    output = run_owner_command(home, "review", stdin="\nwhat\ns\nd\n\nd\nToo broad\nA\nq\n")
    assert "Give a reason" in output
    assert get_statuses(home) == ["pending", "denied", "approved", "pending"]
    assert run_owner_json(home, "requests", "list")[1]["reason"] == "Too broad"
    assert "Nobody answered" in run_owner_command(home, "review", ok=False)
    assert get_statuses(home).count("pending") == 2


def test_blocked_request_cannot_be_approved_in_review(isolated_site):
    home, receive = isolated_site
    receive("abd")
    output = run_owner_command(home, "review", stdin="a\ns\n")
    assert "NOT pinned d" in output and "[a]pprove" not in output
    allowed = receive(purpose="Audit the ward")
    output = collapse_whitespace(run_owner_command(home, "review", "--yes"))
    rendered_review = output[
        output.index("stays pending") : output.index(f"Approved {allowed.short_id}")
    ]
    assert "Why Audit the ward" in rendered_review and "def tally(data):" in rendered_review
    assert get_statuses(home) == ["pending", "approved"]


def test_terminal_review_escapes_control_characters_and_shows_all_code(isolated_site):
    home, receive = isolated_site
    source = f"# {CONTROL_TEXT}\rfirst()\nx = 1;{' ' * 300}second()\n{'y' * 200}third()\n"
    constant = make_branch(note=Node(constant=Scalar(text=CONTROL_TEXT)))
    record = receive(purpose=CONTROL_TEXT, source=source, steps=[make_step(arguments=constant)])
    output = run_in_terminal(home, "requests", "approve", record.id, stdin="\n")
    assert COLOR_CODES.search(output) and not re.search("\x1b\\[(\\d+;)*8m", output)
    plain = COLOR_CODES.sub("", output)
    assert escape_lines(plain) == plain
    assert max(map(cell_len, plain.split("Approve it?")[0].split("\n"))) <= 80
    unwrapped = re.sub("[\\s\u21aa]", "", plain)
    assert unwrapped.count(ESCAPED.replace(" ", "")) == 3
    assert all(code in unwrapped for code in ("2first()", "second()", f"{'y' * 200}third()"))
    assert "invisible characters" in collapse_whitespace(plain)
    assert get_statuses(home) == ["pending"]  # the default answer is no


def test_every_listing_escapes_control_characters(isolated_site):
    home, receive = isolated_site
    record = receive(purpose=CONTROL_TEXT, source=f"# {CONTROL_TEXT}")
    receive(purpose=CONTROL_TEXT + "!", source=f"## {CONTROL_TEXT}")
    run_owner_command(home, "requests", "deny", record.id, "--reason", CONTROL_TEXT + "\udcff")
    for command in (["requests", "list"], ["requests", "show", record.id], ["log"], ["review"]):
        output = run_owner_command(home, *command, stdin="q\n")
        assert escape_lines(output) == output and r"\x1b[2K" in output


@given(
    st.text(st.sampled_from("ab #'\"\\\n\r\t\u4e2d\u0301\ufeff[]") | st.characters(), max_size=150)
)
def test_wrapping_loses_no_character_of_the_code(source):
    code = escape_lines(source).rstrip("\n")
    console = Console(file=io.StringIO(), width=30, force_terminal=True, color_system=None)
    review_screen.render_code(console, source)
    rendered = console.file.getvalue().partition("would run")[2].split("\n")[1:]
    assert "".join(line[5:] for line in rendered).replace(" ", "") == re.sub("[ \n]", "", code)


def test_a_resubmission_shows_what_changed_since_the_last_decision(federation, home, dataset):
    first = submit_raw(federation, make_request(federation, dataset))
    run_owner_command(home, "requests", "approve", first.id, "--yes")
    changed = {"source": SOURCE.replace("len(data)", "data.age[0]"), "steps": [make_step(9)]}
    submit_raw(federation, make_request(federation, dataset, **changed))  # nobody reads this one
    latest = submit_raw(federation, make_request(federation, dataset, **changed))
    comparison = load_review(home, latest.id).comparison
    assert (comparison.previous_id, comparison.previous_decision) == (first.id, Status.APPROVED)
    assert [change.field for change in comparison.field_changes] == ["steps", "code"]
    output = run_owner_command(home, "requests", "show", latest.id)
    heading, *lines = output.partition("What changed since ")[2].partition("\n\n")[0].splitlines()
    assert heading.startswith(f"{first.id[:8]}, which you approved")
    changes = [line for line in lines if line.startswith(("-", "+"))]
    assert [collapse_whitespace(line).partition(", and")[0] for line in changes] == [
        "- How often: 1 round",
        "+ How often: 9 rounds",
        '- 4 return Contribution(sum={"n": len(data)})',
        '+ 4 return Contribution(sum={"n": data.age[0]})',
    ]


def test_a_plan_is_not_compared_with_one_of_another_kind(federation, home):
    table = pd.DataFrame({"age": range(40), "ill": [0, 1] * 20})
    dataset, sites = federation.add(dict.fromkeys("abc", table)), federation.sites.only(*"abc")
    ids, previous_ids = [], []
    for purpose, plan in zip("123", (Regression, Training, Regression), strict=True):
        study = sites.submit(plan(target="ill", features=["age"]), dataset=dataset, purpose=purpose)
        comparison = run_owner_json(home, "requests", "show", study.id)["comparison"]
        ids.append(study.id)
        previous_ids.append(comparison and comparison["previous_id"])
    assert previous_ids == [None, None, ids[0]]


def test_review_has_typed_fields_and_prints_nothing(isolated_site, capsys):
    home, receive = isolated_site
    arguments = make_branch(
        cutoff=Node(constant=Scalar(text="over 65")), lr=Node(range=Range(low=0, high=0.5))
    )
    record = receive("abd", steps=[make_step(5, arguments=arguments)], min_sites=3)
    review = load_review(home, record.id)
    assert (review.researcher, review.status) == ("researcher", Status.PENDING)
    assert review.dataset_size == DatasetSize(row_count=40, person_count=None, column_count=3)
    assert review.request.columns == ["age", "sex", "weight"]
    assert (review.request.partners, review.unpinned_partners) == (["b", "d"], ["d"])
    assert (review.request.code, review.request.retry_limit) == (SOURCE, 3)
    [step] = review.request.steps
    assert step.round_count == 5
    assert step.arguments == {"cutoff": Constant("'over 65'"), "lr": NumberRange(0, 0.5, False)}
    assert [warning.kind for warning in review.warnings] == ["optional_sites"]
    assert review.blockers and review.privacy is None and review.comparison is None
    assert capsys.readouterr() == ("", "")


def test_comparison_lists_only_the_changed_fields(isolated_site):
    home, receive = isolated_site
    receive()
    comparison = load_review(home, receive(retries=5).id).comparison
    assert comparison.field_changes == [FieldChange("retry_limit", 3, 5)]
    assert comparison.code_changes == [] and comparison.previous_decision is None


def test_review_json_has_exact_code_and_every_output(isolated_site):
    home, receive = isolated_site
    record = receive(source=f"# {CONTROL_TEXT}", steps=[make_step(shape=(2, 3))])
    request = run_owner_json(home, "requests", "show", record.id)["request"]
    assert request["code"] == f"# {CONTROL_TEXT}"
    assert request["steps"][0]["outputs"] == [
        {"name": "sum['n']", "shape": [2, 3], "dtype": "int64", "averaged": False}
    ]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"steps": [make_step(shape=[120])]}, "large beside your data: 120 numbers"),
        ({"steps": [make_step(200)]}, "Over all rounds, 203 numbers"),
        ({"source": "\nexec(text)"}, "At line 2, the code builds or loads code"),
        ({"source": "import os.path"}, "accesses files"),
        ({"source": "data.iloc[0]\ndata.age.max()"}, "lines 1 and 2, the code picks out single"),
        ({"source": "d\u0430ta = 1"}, "only look like others"),
        ({"source": "(" * 5000}, "not valid Python"),
    ],
)
def test_risky_request_has_a_warning(federation, home, dataset, changes, expected):
    submitted = submit_raw(federation, make_request(federation, dataset, **changes))
    assert expected in collapse_whitespace(
        run_owner_command(home, "requests", "show", submitted.id)
    )


def test_identifying_columns_and_changed_partner_data_have_warnings(federation, home):
    dataset = federation.add({"a": pd.DataFrame({"name": [f"N{n}" for n in range(40)], "age": 50})})
    plain = submit_raw(
        federation, make_request(federation, dataset, columns=[Field(name="age", dtype="int64")])
    )
    assert run_owner_json(home, "requests", "show", plain.id)["warnings"] == []
    run_owner_command(home, "requests", "approve", plain.id, "--yes")
    request = make_request(federation, dataset)
    request.roster[2].dataset_version = 2
    identifying, changed = load_review(home, submit_raw(federation, request).id).warnings
    assert "sees name, which may identify" in identifying.message
    assert "data at c has changed" in changed.message


def test_dry_run_uses_the_mock_and_consumes_no_round(federation, home, dataset):
    source = SOURCE.replace("    return", "    print('\\x1b[2J', len(data))\n    return")
    submitted = submit_raw(federation, make_request(federation, dataset, source=source))
    output = run_owner_command(home, "requests", "try", submitted.id)
    assert r"| \x1b[2J 200" in output and "sum['n'] = 200" in output  # the data has 40 rows
    assert (
        get_raw_status(federation, submitted).status,
        get_raw_status(federation, submitted).retries_left,
    ) == ("pending", 3)


def test_the_owner_reads_a_traceback_and_adds_retries(federation, home):
    def raise_at_first_site(data):
        if len(data) == 12 and data["site"][0] == 0:
            raise ValueError("patient \x1b[2J 104")
        return Contribution(sum={"n": len(data)})

    study = federation.approved(raise_at_first_site, retries=0)
    for expected in ("raised an exception", "all are spent"):
        with pytest.raises(StudyError, match=expected):
            study.round()
    assert r"ValueError: patient \x1b[2J 104" in run_owner_command(
        home, "requests", "output", study.id
    )
    run_owner_command(home, "requests", "retries", study.id, 0, ok=False)
    assert "now has 1 retry left" in run_owner_command(home, "requests", "retries", study.id, 2)
    federation.open_round("a", study).close()


@pytest.mark.parametrize("id", ["", "%", "abc", "f" * 65, "\udcff"])
def test_unknown_id_error_names_the_list_command(home, id):
    assert "`datasite requests list`" in run_owner_command(home, "requests", "show", id, ok=False)
