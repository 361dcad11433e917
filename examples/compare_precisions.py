"""Check that gpt.py ends within 2% of its float32 loss in bfloat16 and float16. Takes its flags."""

import sys

import common
import gpt
import numpy as np

if __name__ == "__main__":
    flags = gpt.parse_flags()
    if flags.checkpoint or flags.distributed:
        sys.exit("The comparison starts afresh, in one process: no --checkpoint or --distributed.")
    text = gpt.read_text(flags.text)
    mesh = common.fit_mesh(pipe=flags.pipe, data=flags.data, model=flags.model)

    final = {}
    for precision in ("float32", "bfloat16", "float16"):
        print(f"\nTraining in {precision}")
        flags.precision = precision
        _, losses = gpt.train(mesh, text, flags)
        final[precision] = np.mean(losses[-10:])

    print("\nMean loss of the last 10 steps")
    gaps = {precision: loss / final["float32"] - 1 for precision, loss in final.items()}
    for precision, gap in gaps.items():
        print(f"{precision:9} {final[precision]:.4f} {gap:+7.2%}")
    if not all(abs(gap) <= 0.02 for gap in gaps.values()):
        sys.exit("A 16-bit run ended more than 2% from float32.")
