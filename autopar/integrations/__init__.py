"""autopar in scripts that are written for DDP: one module for each library, which needs that library installed.

    from autopar.integrations.transformers import parallelize       # parallelize(trainer, {"dp": 2, "tp": 4})
    from autopar.integrations.accelerate import Accelerator         # Accelerator({"dp": 8})
    from autopar.integrations.lightning import AutoparStrategy      # Trainer(strategy=AutoparStrategy({"dp": 8}))

Each compiles the script's model in place, with `inputs="per_rank"`. The library's processes are then the data ranks.
"""
