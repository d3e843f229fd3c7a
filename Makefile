PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
# The longest first, since they run two at a time.
STACKS := tf-5.5 tf-4.57 unsloth-2026.4 unsloth-2026.10 tf-5.17 deepspeed unsloth-2025.8 torch-2.11 tf-5.3 tf-5.10 peers vllm triton-3.3
WORKERS := 2

.PHONY: install demo test test-slow lint sweep test-videos test-stacks test-rest benchmark
.PRECIOUS: .stacks/%/ready

install: $(READY) $(STACKS:%=.stacks/%/ready) .stacks/ffmpeg/lib

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m 'not sweep and not slow'

test-slow: $(READY)
	$(BIN)/pytest -q -n $(WORKERS) --dist worksteal -m 'slow and not sweep'

# Every architecture, of which `make test` tries a sample, and a real checkpoint.
sweep: $(READY)
	$(BIN)/pytest -q -n $(WORKERS) tests/models tests/integrations/trl/test_other_vision_models.py -m sweep

# The tests of video files, which `make test` skips where the system has no FFmpeg.
test-videos: $(READY) .stacks/ffmpeg/lib
	LD_LIBRARY_PATH=$(abspath .stacks/ffmpeg/lib) $(BIN)/pytest -q tests/integrations/trl/test_media.py -k video_files

.stacks/ffmpeg/lib:
	micromamba create --quiet --yes --prefix $(abspath .stacks/ffmpeg) --channel conda-forge ffmpeg

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs a GPU.
PEERS := PYTHONPATH=$(abspath .stacks/peers)
UNSLOTH_CASES := 2026.10:qwen3 2026.10:qwen3_vl

benchmark: $(READY) .stacks/peers/ready .stacks/unsloth-2026.10/ready
	for name in kernels steps packing vision trainers image_packing rope_index compiled startup convergence; do \
		$(PEERS) $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m benchmarks.unsloth_step $(UNSLOTH_CASES:%=$(abspath .stacks)/unsloth-%)
	$(BIN)/python -m benchmarks.rollouts vision hybrid rewards
	$(BIN)/python -m benchmarks.rollouts text gemma
	$(BIN)/python -m benchmarks.rollouts unsloth peers --unsloth $(abspath .stacks)/unsloth-2026.10
	$(BIN)/python -m benchmarks.publish

test-stacks: $(READY)
	$(MAKE) --jobs 2 --keep-going --output-sync $(STACKS:%=test-on-%)

# All but `test`, for `make --jobs 2 WORKERS=0`. To fit CI's time, the two releases in the middle repeat less here.
test-rest: test-slow $(STACKS:%=test-on-%) sweep lint test-videos
ifeq ($(MAKECMDGOALS),test-rest)
without = $(foreach name,$(1),--ignore-glob '*/test_$(name).py')
REPEATS := --ignore tests/integrations/transformers $(call without,unusual_calls token_savings differential allowlist)
# transformers 4.57 has the same TRL.
test-on-tf-5.5: SELECTION = -m 'stacks and not slow' $(REPEATS) $(call without,merging regrouping conversations trainer_table table)
test-on-tf-5.17: SELECTION = -m 'stacks and not slow' $(REPEATS)
endif

PACKING_TESTS := $(foreach name,compile linear_attention other_markings packing positions upstream_changes varlen,tests/forward/test_$(name).py) \
	tests/forward/vision/test_packed_images.py tests/generation/test_packed_prompts.py \
	tests/integrations/transformers/test_towers.py tests/integrations/trl/test_sft_boundaries.py

test-on-%: SELECTION = -m stacks
test-on-tf-5.3: SELECTION = -m stacks tests/test_catalogue.py $(PACKING_TESTS)
test-on-tf-5.10: SELECTION = tests/forward/test_other_markings.py tests/generation/test_guards.py \
	$(foreach name,media scaling trainer_table,tests/integrations/trl/test_$(name).py) \
	-k 'second_turn or keeps_its_state or both_image_columns or student_and_teacher or precomputed or (any_update and KTO)'
test-on-torch-2.11: SELECTION = tests/forward/test_compile.py -k real_operator
test-on-triton-3.3: SELECTION = tests/ops/test_builds.py
test-on-peers: SELECTION = tests/test_catalogue.py tests/integrations/peers
test-on-vllm: SELECTION = tests/integrations/peers/test_vllm.py
test-on-deepspeed: SELECTION = tests/integrations/distributed -k 'zero3 or ulysses'
test-on-unsloth-%: SELECTION = tests/integrations/unsloth
test-on-%: .stacks/%/ready $(READY)
	PYTHONPATH=$(abspath .stacks/$*) ROPE_PATCH_TEST_STACK=$* $(BIN)/pytest -q -p no:cacheprovider $(SELECTION)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(READY): pyproject.toml tests/requirements.txt tests/stacks/newest.txt | $(BIN)/pip
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[train]' -r tests/requirements.txt
	touch $@

# Most of a stack is never imported, so it is compiled on first use.
.stacks/%/ready: tests/stacks/%.txt $(wildcard tests/stacks/parts/*.txt) | $(BIN)/pip
	rm -rf .stacks/$*
	$(BIN)/pip install --quiet --no-compile --no-deps --target .stacks/$* -r $<
	touch $@
