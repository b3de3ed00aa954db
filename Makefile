# The everyday commands. CMake does the building.
BUILD ?= build
JOBS ?= $(shell nproc 2>/dev/null || echo 2)
CMAKE_FLAGS ?=
VENV ?= build/venv
PREFIX ?= /usr/local
DESTDIR ?=
# For `make ggml`: the prefix of a ggml of your own, or else the conda-forge package to fetch.
GGML ?=
GGML_PACKAGE ?= llama.cpp=9222
# For `make fuzz`. FUZZ_RUNS replaces the seconds by a number of inputs from a fixed seed.
FUZZ_SECONDS ?= 60
FUZZ_RUNS ?=
FUZZ_TARGETS ?=
FUZZ_PYTHON ?= $(VENV)/bin/python

SNUG = $(BUILD)/snug
GGML_PREFIX = $(shell realpath -m $(or $(GGML),$(BUILD)/ggml))
C_FILES = $(shell find include src tests examples bench -name '*.[ch]')
# CMake's own make would otherwise inherit this one's job server and warn about it.
compile = MAKEFLAGS=--no-print-directory cmake --build $(1) --parallel $(JOBS)
COMPILE = $(call compile,$(BUILD))
# Without these the web page shows plain text, which CMake warns of.
PAGE_PACKAGES = tools/install-packages page || true

# Not every shell expands the ~ of PREFIX=~/.local.
FULL_PREFIX = $(shell realpath -ms '$(patsubst ~/%,$(HOME)/%,$(PREFIX))')
INSTALLED = bin/snug include/snug.h lib/libsnug.so lib/libsnug.so.* lib/snug lib/cmake/snug \
    lib/pkgconfig/snug.pc share/doc/snug share/man/man1/snug.1 share/zsh/site-functions/_snug \
    share/bash-completion/completions/snug share/fish/vendor_completions.d/snug.fish
REFRESH_LIBRARIES = case '$(DESTDIR)$(FULL_PREFIX)' in /usr | /usr/local) ldconfig || true ;; esac

DEMO_MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_FALLBACK = openai-community/gpt2
DEMO_QUESTION = Why is the sky blue?

.PHONY: all install uninstall deb tarball ggml mpi demo test test-devices lint format clean
.PHONY: build-tests configure-tests test-threads fuzz
.NOTPARALLEL:

all:
	@tools/install-packages build
	@$(PAGE_PACKAGES)
	@cmake -B $(BUILD) --log-level=WARNING $(CMAKE_FLAGS)
	@$(COMPILE) --target snug snug_shared manuals limits

install: all
	DESTDIR='$(DESTDIR)' cmake --install $(BUILD) --prefix '$(FULL_PREFIX)'
	@$(REFRESH_LIBRARIES)

uninstall:
	cd '$(DESTDIR)$(FULL_PREFIX)' && rm -rf $(INSTALLED)
	@$(REFRESH_LIBRARIES)

deb tarball: all
	@tools/install-packages page $(filter deb,$@)
	cpack --config $(BUILD)/CPackConfig.cmake -G $(if $(filter deb,$@),DEB,TGZ)

# The build remembers the ggml, so a later `make` keeps the module up to date.
ggml:
	@tools/install-packages build
	@$(PAGE_PACKAGES)
	@$(if $(GGML),true,tools/install-ggml '$(GGML_PREFIX)' '$(GGML_PACKAGE)')
	@cmake -B $(BUILD) --log-level=WARNING -DSNUG_GGML='$(GGML_PREFIX)' $(CMAKE_FLAGS)
	@$(COMPILE) --target snug snug_shared
	@$(SNUG) devices

# CMake builds the MPI module wherever it finds Open MPI.
mpi:
	@tools/install-packages mpi
	@$(MAKE) --no-print-directory all

demo: all
	@if $(SNUG) pull $(DEMO_MODEL); then \
	    printf '\n> %s\n' '$(DEMO_QUESTION)'; \
	    $(SNUG) chat $(DEMO_MODEL) --temp 0 -n 200 --single-turn -p '$(DEMO_QUESTION)'; \
	else \
	    printf 'Trying %s instead.\n\n> The sky is blue because...\n' $(DEMO_FALLBACK); \
	    $(SNUG) run $(DEMO_FALLBACK) --temp 0 --repeat-penalty 1.2 -n 48 \
	        -p 'The sky is blue because'; \
	fi

configure-tests:
	@tools/install-packages build test
	@$(PAGE_PACKAGES)
	@cmake -B $(BUILD) --log-level=WARNING -DSNUG_TESTS=ON $(CMAKE_FLAGS)

build-tests: configure-tests
	@$(COMPILE)

test: build-tests $(VENV)/test.installed
	tools/check-calls $(BUILD)
	ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
	SNUG_BUILD_DIR=$(BUILD) $(VENV)/bin/pytest tests --ignore=tests/reference

test-devices: configure-tests ggml $(VENV)/test.installed
	@$(COMPILE)
	SNUG_BUILD_DIR=$(BUILD) $(VENV)/bin/pytest tests/backend/device

test-threads: $(VENV)/test.installed
	@$(MAKE) --no-print-directory configure-tests BUILD=$(BUILD)/threads \
	    CMAKE_FLAGS='-DSNUG_SANITIZE=thread $(CMAKE_FLAGS)'
	@$(call compile,$(BUILD)/threads) --target snug test_pool peak_of server_shim
	$(BUILD)/threads/tests/test_pool
	SNUG_SANITIZED=1 SNUG_BUILD_DIR=$(BUILD)/threads $(VENV)/bin/pytest \
	    tests/engine/test_threads.py tests/engine/test_shedding.py tests/engine/test_soak.py

fuzz: $(VENV)/test.installed
	@tools/install-packages build fuzz
	@cmake -S tests/fuzz -B $(BUILD)/fuzz --log-level=WARNING -DCMAKE_C_COMPILER=clang \
	    -DOPTIMIZE=$(if $(FUZZ_RUNS),-O0,-O1) $(CMAKE_FLAGS)
	@$(call compile,$(BUILD)/fuzz)
	PYTHONPATH=tests $(FUZZ_PYTHON) -m fuzz.run $(BUILD)/fuzz $(FUZZ_TARGETS) --jobs $(JOBS) \
	    $(if $(FUZZ_RUNS),--runs $(FUZZ_RUNS),--seconds $(FUZZ_SECONDS))

lint: configure-tests $(VENV)/lint.installed
	@tools/install-packages lint
	@clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy
	tools/check-layers
	@tools/tidy $(BUILD) $(JOBS)

format: $(VENV)/lint.installed
	@tools/install-packages lint
	@clang-format -i $(C_FILES)
	$(VENV)/bin/ruff check --select I --fix
	$(VENV)/bin/ruff format

$(VENV)/%.installed: tools/requirements/%.txt
	@tools/install-packages python
	test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --no-compile -r $<
	@touch $@

clean:
	rm -rf $(BUILD)
