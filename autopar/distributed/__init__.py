"""Connects the ranks: their devices and process groups, the collectives, and the check that all make the same call.

A `Communicator` is all that a program sees of this. `ProcessWorld` gives a real one, and `FakeWorld` one for each rank:

    world = FakeWorld(FakeMesh(dp=2))
    world.run(lambda rank: world.communicators[rank].all_reduce(torch.ones(1), "dp", "sum")())      # 2.0 on both
"""
