PYTHON ?= python3.15
VENV ?= .venv
BIN = $(VENV)/bin
STUBS ?= proto

.PHONY: demo test lint docs stubs lock

demo: $(VENV)/.installed
	$(BIN)/researcher demo

test: $(VENV)/.installed-dev
	@$(BIN)/python -m compileall -q datasite researcher crypto proto
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && $(MAKE) -s stubs STUBS=$$fresh \
	  && diff -r -x '*.proto' -x '__*' -x py.typed $$fresh proto && rm -r $$fresh \
	  || { echo "The generated stubs are stale. Run: make stubs"; exit 1; }

docs: $(VENV)/.installed-dev
	$(BIN)/zensical build --strict --clean

stubs: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m grpc_tools.protoc -I proto \
	  --python_out=$(STUBS) --grpc_python_out=$(STUBS) \
	  --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet,only_async:$(STUBS) \
	  proto/datasite_proto/v1/*.proto
	cd $(STUBS)/datasite_proto/v1 && rm data_pb2_grpc.* request_pb2_grpc.* worker_pb2_grpc.*

lock: $(VENV)/.installed-dev
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --upgrade --no-annotate --quiet \
	  --custom-compile-command "make lock" --output-file constraints.txt

# --clear replaces an environment that an earlier Python made.
$(BIN)/python3.15:
	$(PYTHON) -m venv --clear $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python3.15
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python3.15
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.installed
