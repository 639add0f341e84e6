"""A differential fuzzer: random programs on random meshes must give what eager mode gives on one device.

python -m tests.fuzz --programs 3000 --jobs 2 --seed 0
python -m tests.fuzz --only 17          prints program 17, runs it, and shrinks it if it fails

statements/   one short function for each kind of statement; add yours there
body.py       what those functions write to: a module that runs as it grows
programs.py   a whole program from a seed: the model, its batches, the training loop, the mesh and the strategy
compare.py    runs a training loop in eager mode and compiled, and compares
outcomes.py   classifies a program's result, and shrinks a failure
reach.py      measures which simplifications and passes the programs reach
"""
