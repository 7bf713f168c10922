# uv comes from PATH, or else is installed into .tools.
UV := $(or $(shell command -v uv),.tools/bin/uv)
SYNC := $(UV) sync --locked --inexact --quiet
BIN := .venv/bin

.PHONY: demo test lint benchmarks browser development

demo: | $(UV)
	$(SYNC) --no-dev
	$(BIN)/coteach demo

test: browser node_modules
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: development node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports
	npm run --silent lint

benchmarks: | $(UV)
	$(SYNC) --group benchmarks
	$(BIN)/python -m benchmarks

# Without bytecode, every process that a test starts would compile torch.
development: | $(UV)
	$(SYNC) --compile-bytecode

# For the page's linters, and for ONNX Runtime Web. Without npm, the test in that runtime is skipped.
node_modules: package-lock.json
	! command -v npm >/dev/null || { npm ci --silent --no-audit --no-fund && touch $@; }

# The review page is tested in Chromium: the system's, else Debian's for root, else Playwright's.
browser: development
	@command -v chromium-headless-shell >/dev/null || command -v chromium >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && [ -f /etc/debian_version ] && ! grep -qi ubuntu /etc/os-release \
			&& apt-get update -qq && apt-get install -y -qq chromium-headless-shell >/dev/null; } \
		|| $(BIN)/playwright install chromium

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
