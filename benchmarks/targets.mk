.PHONY: bench-torch bench-plot bench-partitioners bench-first-call bench-planning

bench: $(VENV)/.base
	$(BIN)/python -m benchmarks $(ARGS)

# The same, after installing PyTorch, which then takes part.
bench-torch: $(VENV)/.torch bench

# make bench-plot ARGS="results.json plot.svg"
bench-plot: $(VENV)/.bench
	$(BIN)/python -m benchmarks.plot $(ARGS)

# make bench-partitioners ARGS="--seeds 0:200"
bench-partitioners: $(VENV)/.base
	$(BIN)/python -m benchmarks.partitioners $(ARGS)

# make bench-first-call ARGS="--layers 12 --ways place"
bench-first-call: $(VENV)/.base
	$(BIN)/python -m benchmarks.first_call $(ARGS)

# make bench-planning ARGS="--plans 'Gemma 3 27B' --searches"
bench-planning: $(VENV)/.base
	$(BIN)/python -m benchmarks.planning $(ARGS)
