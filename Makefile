PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEER := .venv-sb3
RLLIB := .venv-rllib

.PHONY: setup demo test test-slow test-all lint docs bench bench-learning bench-offline bench-probes bench-pong bench-replay
.PHONY: bench-collection bench-actors bench-rllib bench-scaling bench-intake bench-many-actors bench-soak bench-dmpo bench-search
.PHONY: ppo-reference sac-reference planted-bugs bench-regression bench-montezuma bench-population bench-disk bench-gpu traces

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The base package alone, since some extras have no wheels for the newest Pythons.
$(BIN)/greenroom:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .

demo: $(BIN)/greenroom
	$(BIN)/greenroom train dqn --env CartPole-v1 --steps 100000 --stop-at 500 --eval-episodes 20

test: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m 'not slow'

test-slow: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m slow

test-all: setup
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

# The manual as a site, in site/. A broken link or a page that is missing from mkdocs.yml fails the build.
docs: setup
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/mkdocs build

# Whether seeded runs of the working tree equal those of a revision: make traces BASE=main ONLY="dqn r2d2"
traces: setup
	set -e; folder=$$(mktemp -d); trap 'rm -r "$$folder"' EXIT; \
	git archive $(or $(BASE),HEAD) src | tar -x -C "$$folder"; \
	PYTHONPATH="$$folder/src" $(BIN)/python benchmarks/traces.py record "$$folder/base.json" $(if $(ONLY),--only $(ONLY)); \
	$(BIN)/python benchmarks/traces.py record "$$folder/tree.json" $(if $(ONLY),--only $(ONLY)); \
	$(BIN)/python benchmarks/traces.py compare "$$folder/base.json" "$$folder/tree.json"

planted-bugs: setup
	$(BIN)/python benchmarks/planted_bugs.py

# TASKS picks some of them: make bench-learning TASKS="dqn-cartpole r2d2-cue"
bench-learning: setup
	$(BIN)/pip install --quiet --constraint constraints.txt popgym minigrid
	$(BIN)/python benchmarks/learning.py $(TASKS) $(FLAGS)
	$(BIN)/python benchmarks/figures.py

# The manual's learning curves, from the files in benchmarks/curves.
.PHONY: figures
figures: setup
	$(BIN)/python benchmarks/figures.py

# FLAGS picks a part: make bench-offline FLAGS="--tasks pendulum --agents iql --seeds 0"
bench-offline: setup
	$(BIN)/python benchmarks/offline.py $(FLAGS)

bench-probes: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/probes.py

bench-pong: setup
	$(BIN)/python benchmarks/learning.py dqn-pong

bench-dmpo: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/dmpo_update.py $(FLAGS)

bench-search: setup
	$(BIN)/python benchmarks/episodic_search.py

bench-montezuma: setup
	$(BIN)/python benchmarks/montezuma.py

bench-population: setup
	$(BIN)/pip install --quiet --constraint constraints.txt minatar
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/population.py

bench-disk: setup
	$(BIN)/python benchmarks/disk_replay.py

bench-replay: setup
	$(BIN)/python benchmarks/replay.py

.PHONY: bench-replay-speed
bench-replay-speed: setup
	$(BIN)/python benchmarks/replay_speed.py $(BASE) $(FLAGS)

$(PEER)/installed: constraints.txt
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/pip install --quiet "$$(grep '^torch==' constraints.txt)" "$$(grep '^ale-py==' constraints.txt)" \
		stable-baselines3==2.9.2 sbx-rl==0.28.0 jax==0.10.2 cpprb==11.0.0 opencv-python-headless tensorboard \
		$$(grep -E '^(mujoco|imageio)==' constraints.txt)
	touch $@

ppo-reference: $(PEER)/installed
	$(PEER)/bin/python benchmarks/sb3_ppo_losses.py > tests/data/sb3_ppo.json

sac-reference: $(PEER)/installed
	$(PEER)/bin/python benchmarks/sb3_sac_update.py tests/data/sb3_sac.json

bench-actors: setup
	$(BIN)/python benchmarks/learning.py $(or $(TASKS),dqn-cartpole impala-cartpole r2d2-no-velocity) --actors 2

$(RLLIB)/installed: constraints.txt
	$(PYTHON) -m venv $(RLLIB)
	$(RLLIB)/bin/pip install --quiet "$$(grep '^torch==' constraints.txt)" "$$(sed -n 's/^ray==/ray[rllib]==/p' constraints.txt)"
	touch $@

# PARTS picks some of it: make bench PARTS="pong split"
bench: setup $(PEER)/installed $(RLLIB)/installed
	$(BIN)/python benchmarks/bench.py --peer-python $(PEER)/bin/python --rllib-python $(RLLIB)/bin/python \
		$(if $(PARTS),--parts $(PARTS))

# Our rates beside those of an earlier revision: make bench-regression BASE=main FLAGS="--parts pong"
bench-regression: setup
	$(BIN)/python benchmarks/regression.py $(or $(BASE),HEAD) $(FLAGS)

bench-collection: setup
	$(BIN)/python benchmarks/collection.py $(BASE) $(FLAGS)

# It installs no peer, so as to need no network. It uses that of `make bench` if there is one.
bench-gpu: setup
	$(BIN)/python benchmarks/gpu.py $(if $(wildcard $(PEER)/installed),--peer-python $(PEER)/bin/python) $(FLAGS)

bench-rllib: setup $(RLLIB)/installed
	$(BIN)/python benchmarks/impala_speed.py --peer-python $(RLLIB)/bin/python $(FLAGS)

bench-scaling: setup
	$(BIN)/python benchmarks/scaling.py

.PHONY: bench-inference
bench-inference: setup
	$(BIN)/python benchmarks/inference.py

bench-intake: setup
	$(BIN)/python benchmarks/intake.py

# As root, after: apt-get install slurmctld slurmd slurm-client munge
.PHONY: bench-slurm
bench-slurm: setup
	$(BIN)/python benchmarks/slurm.py

bench-many-actors: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/many_actors.py

bench-soak: setup
	PYTHONPATH=tests $(BIN)/python benchmarks/soak.py
