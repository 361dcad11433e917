.PHONY: check-precision
.DEFAULT_GOAL := demo

demo: $(VENV)/.base
	$(BIN)/python examples/gpt.py --pipe 4 --chunks 2 $(ARGS)
	$(BIN)/python examples/gpt.py --pipe 2 --data 2 --model 2 --steps 30 $(ARGS)

examples: $(VENV)/.test
	$(BIN)/python examples/llama_nnx.py
	$(BIN)/python examples/resnet_linen.py
	$(BIN)/python examples/seq2seq_equinox.py
	$(BIN)/python examples/mixture_of_experts.py
	$(BIN)/python examples/mixtral.py
	$(BIN)/python examples/long_context.py
	$(BIN)/python examples/search_llama.py --time-limit 10
	$(BIN)/python examples/finetune_gpt2.py --steps 2 --output build/examples/gpt2
	rm -rf build/examples/checkpoints
	$(BIN)/python examples/gpt.py --pipe 4 --chunks 2 --steps 2 --checkpoint build/examples/checkpoints
	$(BIN)/python examples/gpt.py --pipe 2 --model 2 --steps 4 --checkpoint build/examples/checkpoints

check-precision: $(VENV)/.base
	$(BIN)/python examples/compare_precisions.py --chunks 2 --steps 200 --log-every 50 $(ARGS)
