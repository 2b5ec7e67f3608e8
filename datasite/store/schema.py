"""The tables of a site's database. A change here needs a migration, and a new FORMAT."""

from sqlalchemy import JSON, Boolean, Float, Index, Integer, LargeBinary, MetaData, Table, Text
from sqlalchemy import Column as C

FORMAT = "3"

metadata = MetaData()

site = Table(
    "site", metadata, C("name", Text, primary_key=True), C("record_head", Text, nullable=False)
)

peers = Table(
    "peers",
    metadata,
    C("name", Text, primary_key=True),
    C("identity", LargeBinary, nullable=False, unique=True),
)

invites = Table(
    "invites",
    metadata,
    C("secret_hash", LargeBinary, primary_key=True),
    C("researcher", Text, nullable=False),
    C("expires", Float, nullable=False),
)

researchers = Table(
    "researchers",
    metadata,
    C("name", Text, primary_key=True),
    C("token_hash", LargeBinary, nullable=False, unique=True),
    C("joined", Float, nullable=False),
)

# A removed dataset keeps its row, with no description, so that no version number is reused.
datasets = Table(
    "datasets",
    metadata,
    C("name", Text, primary_key=True),
    C("version", Integer, nullable=False),
    C("description", LargeBinary),
    C("rows", Integer, nullable=False),
    C("people", Integer, nullable=False),
    C("people_by_column", JSON, nullable=False),
    C("most_rows", JSON, nullable=False),  # the largest row counts per person, descending
    C("added", Float, nullable=False),
    C("file", Text),  # the name of the file that holds its rows; see `dataset_files`
)

requests = Table(
    "requests",
    metadata,
    C("id", Text, primary_key=True),
    C("researcher", Text, nullable=False),
    C("dataset", Text, nullable=False),
    C("purpose", Text, nullable=False),
    C("status", Text, nullable=False),
    C("reason", Text, nullable=False),
    C("received", Float, nullable=False),
    C("expires", Float, nullable=False),
    C("retries", Integer, nullable=False),
    C("last_number", Integer, nullable=False),
    # One number for each step.
    C("rounds", JSON, nullable=False),
    C("started", JSON, nullable=False),
    C("answered", JSON, nullable=False),
    Index("requests_by_researcher", "researcher", "received"),
)

# Separate from `requests`, whose rows are rewritten every round.
documents = Table(
    "documents", metadata, C("id", Text, primary_key=True), C("data", LargeBinary, nullable=False)
)

# Every roster that was ever approved: the name, identity and data version of each site.
rosters = Table(
    "rosters",
    metadata,
    C("id", Integer, primary_key=True),
    C("dataset", Text, nullable=False, index=True),
    C("request", Text, nullable=False),
    C("members", JSON, nullable=False),
)

rounds = Table(
    "rounds",
    metadata,
    C("request", Text, primary_key=True),
    C("number", Integer, primary_key=True),
    C("step", Text, nullable=False),
    C("round", Integer, nullable=False),
    C("started", Float, nullable=False),
    C("outcome", Text, nullable=False),
    C("output", Text, nullable=False),
    C("figures", JSON, nullable=False),
)

# Budgets and charges are keyed by dataset name, so they survive its replacement or removal.
budgets = Table(
    "budgets",
    metadata,
    C("dataset", Text, primary_key=True),
    C("epsilon", Float, nullable=False),
    C("delta", Float, nullable=False),
    C("restored", Float),  # the time of a backup, until the owner has set the budget again
)

# The cost of each approved study that has privacy.
charges = Table(
    "charges",
    metadata,
    C("request", Text, primary_key=True),
    C("dataset", Text, nullable=False, index=True),
    C("version", Integer, nullable=False),
    C("person", Text, nullable=False),
    C("epsilon", Float, nullable=False),
    C("delta", Float, nullable=False),
    C("spent", Boolean, nullable=False),  # false while reserved, until the first round
)

# The audit log.
record = Table(
    "record",
    metadata,
    C("number", Integer, primary_key=True),
    C("time", Float, nullable=False),
    C("event", Text, nullable=False),
    C("details", Text, nullable=False),
    C("hash", Text, nullable=False),
)
