"""A differential fuzzer: random programs on random meshes must give what eager mode gives on one device.

python -m tests.fuzz --programs 3000 --jobs 2 --seed 0
python -m tests.fuzz --only 17          prints program 17, runs it, and shrinks it if it fails
python -m tests.fuzz --padded           models on padded batches, many of which leak their padding on purpose

After every call it compares the loss, outputs, gradients, buffers and the caller's arguments. A program ends as one of:

match            equal to eager mode
refused          autopar raised an `autopar.Error` of its own; these are counted by reason
unfit            eager mode raises, gives a NaN, or has a result that depends on rounding
wrong result     the run fails
internal error   any other exception, also inside an `autopar.Error`, or a hang; the run fails

A run also fails if under 85% of its programs match, or with --padded if under 30% skip some padding. With --reach, they
must reach every result of every simplification and make every pass change something, so a new one needs a statement.
With backend="inductor" the fused runs of ops are formed, but run uncompiled.

statements/   one short function for each kind of statement; add yours there
body.py       what those functions write to: a module that runs as it grows
programs.py   a whole program from a seed: the model, its batches, the training loop, the mesh and the strategy
compare.py    runs a training loop in eager mode and compiled, and compares
outcomes.py   classifies a program's result, and shrinks a failure
reach.py      measures which simplifications and passes the programs reach
"""
