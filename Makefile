# make train-gemtrans [DATA=dir] [EXPERIMENT=name] [OUT=dir] [ARGS="--model.lr 3e-4"]
# Every target first builds .venv if needed; PY=python3 uses an existing environment instead.

ifeq ($(origin PY),undefined)
PY := .venv/bin/python
INSTALLED := .venv/.installed
endif

# The experiment that DATA selects when EXPERIMENT is not given: each paper's own recipe.
# A paper that is not listed runs its demo's settings on DATA.
recipe.gemtrans := echonet-dynamic
recipe.echognn := echonet-dynamic
recipe.pulseheart := echonet-dynamic
recipe.echoglad := unity
recipe.graphecv := camus
recipe.unet := camus
recipe.mi := hmc-qu
recipe.transporter := pocus
recipe.r2plus1d := echonet-dynamic

quote = '$(subst ','\'',$(1))'
option = $(if $(value $(2)),$(1) $(call quote,$(value $(2))))
experiment = $(or $(EXPERIMENT),$(if $(value DATA),$(recipe.$*)),demo)

ifeq ($(origin DATA)$(value DATA),command line)
$(error DATA is empty: name the dataset directory, or leave DATA out to train on phantoms)
endif

PAPERS := $(patsubst experiments/%/demo.yaml,%,$(wildcard experiments/*/demo.yaml))
TRAIN := $(addprefix train-,$(PAPERS))
.PHONY: help $(TRAIN) apical-lv test lint bench

help: ## List the targets
	@awk 'FNR == 1 {split(FILENAME, path, "/"); gsub(/"""/, ""); printf "  make train-%-12s %s\n", path[3], $$0}' \
		$(PAPERS:%=echo_lightning/papers/%/__init__.py)
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-18s %s\n", $$1, $$2}' Makefile
	@echo 'Training takes [DATA=dir] [EXPERIMENT=name] [OUT=dir] [ARGS="--model.lr 3e-4"]'

$(TRAIN): train-%: $(INSTALLED)
	$(strip $(PY) -m echo_lightning train $*/$(experiment)) $(call option,--data.root,DATA) $(call option,--out,OUT) $(ARGS)

# Each stage starts from the newest run of the one before.
stage = $(PY) -m echo_lightning train unet/$(2) $(call option,--data.root,DATA) --no-test --out runs/apical-lv/$(1)
stage_checkpoint = "$$(ls -d runs/apical-lv/$(1)/*/ | tail -n 1)checkpoints/best.ckpt"

apical-lv: $(INSTALLED) ## Train the bundled model again, from DATA=CAMUS and POCUS=dir
	$(if $(and $(value DATA),$(value POCUS)),,$(error set DATA to CAMUS, and POCUS to its directory))
	$(call stage,1,camus-cpu)
	$(call stage,2,apical-lv) --init-from $(call stage_checkpoint,1)
	$(call stage,3,apical-lv) --init-from $(call stage_checkpoint,2) \
		--model.size 144 --model.start_size null --model.lr 3e-4 --data.augment.scanner 0.45 \
		--trainer.max_epochs 16 --trainer.check_val_every_n_epoch 8
	$(PY) -m recipes.apical_lv.bundle $(call stage_checkpoint,3)
	$(PY) -m recipes.apical_lv.train_views $(call option,--camus,DATA) $(call option,--pocus,POCUS)

test: $(INSTALLED) ## Run the tests; those on real data need ECHO_DATA=dir
	OMP_NUM_THREADS=1 $(PY) -m pytest -n logical --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(INSTALLED) ## Check style, types and the direction of imports
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

bench: $(INSTALLED) ## Time the models and the data layer
	$(PY) benchmarks/run.py $(ARGS)

.venv/.installed: pyproject.toml
	python3 -m venv .venv
	.venv/bin/python -m pip install -e ".[dev]"
	touch $@
