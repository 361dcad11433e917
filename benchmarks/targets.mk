.PHONY: bench-torch bench-plot bench-partitioners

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
