# Everything that these tasks install goes into .tools/, apart from a few system packages.
TOOLS := $(CURDIR)/.tools
PYTHON := $(TOOLS)/python/bin/python
MINILM := $(TOOLS)/models/minilm/onnx/model.onnx

BINARY := target/release/triton-provision

.PHONY: demo test lint bench accuracy fuzz dist check-install system-packages release
.DELETE_ON_ERROR:

demo: $(TOOLS)/rtx/.installed $(MINILM) ## Miss, hit and force on MiniLM with real plans and no GPU
	cargo build --release --locked
	scripts/demo.sh

test: system-packages $(addprefix $(TOOLS)/,rtx/.installed python/.installed lean/.installed triton/.installed seaweedfs/.installed) $(MINILM) ## Every test
	cargo test --locked --features native
	$(PYTHON) -m pytest

lint: system-packages $(TOOLS)/python/.installed ## rustfmt, clippy with each set of features, ruff and mypy
	cargo fmt --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked -- -D warnings
	cargo clippy --locked --all-targets --features native -- -D warnings
	cargo clippy --locked --all-targets --features native-tensorrt -- -D warnings
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

bench: release $(addprefix $(TOOLS)/,rtx/.installed python/.installed seaweedfs/.installed) $(MINILM) ## The speed and memory targets; ONLY=warm picks one group
	scripts/need-package.sh b3sum curl time
	PYTHONPATH=tests/python $(PYTHON) bench/speed.py $(BINARY) $(ONLY)

accuracy: release $(TOOLS)/rtx/.installed $(TOOLS)/accuracy/.installed $(MINILM) ## FP16 and LoRA on real models; installs PyTorch
	PYTHONPATH=tests/python $(TOOLS)/accuracy/bin/python bench/accuracy.py $(BINARY)

SECONDS_EACH := 600
fuzz: ## Each fuzz target for SECONDS_EACH; needs `cargo install cargo-fuzz`
	for target in onnx pbtxt; do \
	  mkdir -p fuzz/corpus/$$target && cp fuzz/seeds/$$target/* fuzz/corpus/$$target/ && \
	  cargo fuzz run --sanitizer none $$target -- -max_total_time=$(SECONDS_EACH) -timeout=10 || exit; \
	done

dist: release ## The release tarball, in dist/
	scripts/dist.sh $(BINARY)

check-install: $(TOOLS)/rtx/.installed $(MINILM) ## Installs from the crate and from git, and runs the main job with each
	scripts/check-install.sh

release: system-packages
	cargo build --locked --release --features native

# The native builder's bindings need libclang, and the tests make keys with openssl.
system-packages:
	scripts/need-package.sh libclang-dev g++ openssl

$(TOOLS)/%/.installed: requirements/%.txt
	python3 -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

$(TOOLS)/triton/.installed: scripts/install-triton.sh | $(TOOLS)/python/.installed
	$< $(@D) $(PYTHON)
	touch $@

$(TOOLS)/seaweedfs/.installed: scripts/install-seaweedfs.sh
	$< $(@D)
	touch $@

$(MINILM): | $(TOOLS)/rtx/.installed
	$(TOOLS)/rtx/bin/hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir $(TOOLS)/models/minilm
