"""TRL's supervised trainer pads each batch to its longest sample, and asks for per-token metrics beside the loss."""

import torch.distributed as dist

from autopar import Strategy
from tests.integrations.scripts import assert_same, slowly_on_two_ranks
from tests.integrations.test_trl import supervised
from tests.padding.support import is_packed


@slowly_on_two_ranks
def test_sft_skips_its_padding_and_matches_ddp(folder):
    trainer, found = supervised(folder, ({"dp": 2}, {"strategy": Strategy(zero=3, skip_padding=True)}))
    assert_same(found, supervised(folder, None)[1])
    model = trainer.model_wrapped
    assert is_packed(model, dist.get_rank()) and "100%" in model.plan.padding, model.plan.padding
