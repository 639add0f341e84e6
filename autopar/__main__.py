"""`python -m autopar`, which is also how torchrun starts it: `torchrun --nproc-per-node 2 -m autopar run ...`."""

from autopar.cli import main

if __name__ == "__main__":
    main()
