# Each target makes the environment that it needs: .venv for development, .venv-demo (no torch) for the demo.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
DEV = $(VENV)/.installed
export ORT_DISABLE_TELEMETRY = 1

.PHONY: help demo test lint wheel-check
help:
	@grep -E '^[a-z-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 14

$(DEV): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-demo/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

demo: .venv-demo/.installed  ## compress a small model, serve it, and watch it hold its budget as the ticks triple
	.venv-demo/bin/ticktrim demo

# These time or poll real servers, so they get the cores to themselves. The others run side by side.
WITH_SERVERS = $(addprefix tests/,client control deploy manual measure released server compression/test_pipeline.py)
test: $(DEV) $(if $(shell command -v npm),build/node)  ## run the tests
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(addprefix --ignore=,$(WITH_SERVERS))
	$(BIN)/pytest $(WITH_SERVERS)

build/node:  # stock grpc-js, as a peer in the tests
	npm install --silent --no-fund --no-audit --prefix $@ @grpc/grpc-js@1.14 @grpc/proto-loader@0.8

lint: $(DEV)  ## ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: $(DEV)  ## install a built wheel without torch, and run the demo outside the checkout
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m build --wheel --outdir "$$scratch" . >/dev/null; \
	$(PYTHON) -m venv "$$scratch/venv"; cd "$$scratch"; \
	venv/bin/pip install --quiet ./*.whl; venv/bin/ticktrim demo

.PHONY: proto
proto: $(DEV)  ## regenerate ticktrim/wire from proto/
	$(BIN)/python -m grpc_tools.protoc -Iticktrim/wire=proto --python_out=. --pyi_out=. proto/signals.proto proto/inference.proto
	$(BIN)/python -m grpc_tools.protoc -Iticktrim/wire=proto --grpc_python_out=. proto/signals.proto
	mv ticktrim/wire/signals_pb2_grpc.py testkit/  # stock stubs, which only tests and benchmarks call

.PHONY: demo-model
demo-model: $(DEV)  ## retrain the model that `ticktrim demo` ships, on the simulated market
	$(BIN)/python -m ticktrim train simulated --arch lstm --window 40 --width 128 --steps 600 --out ticktrim/demo/model.onnx --replace

# Both need a C++ compiler and Debian's libgrpc++-dev, libprotobuf-dev, protobuf-compiler-grpc and pkg-config.
GRPC_FLAGS = -std=c++17 -O2 $(shell pkg-config --cflags --libs grpc++ protobuf)
.PHONY: examples bench
examples: build/examples/client  ## build the C++ client

build/examples/client: examples/client.cc proto/signals.proto
	mkdir -p $(@D)
	protoc -Iproto --cpp_out=$(@D) --grpc_out=$(@D) --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin) signals.proto
	$(CXX) -I$(@D) $< $(@D)/signals.pb.cc $(@D)/signals.grpc.pb.cc $(GRPC_FLAGS) -o $@

build/peers/%: benchmarks/peers/%.cc
	mkdir -p $(@D)
	$(CXX) $< $(GRPC_FLAGS) -o $@

bench: $(DEV) build/peers/load build/peers/echo  ## run ticktrim and its peers, and write their tables in docs/benchmarks.md
	PYTHON=$(BIN)/python benchmarks/peers/install.sh
	$(BIN)/python -m benchmarks.peers $(PARTS)
